"""Makes a file's pages into one document.

Each step takes and gives a stream of pages, and remembers little of those before. So memory stays
flat, and pages still appear while the job runs.
"""
