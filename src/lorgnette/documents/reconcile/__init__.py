"""The model gives a page's layout, and the PDF gives its characters. Start at `page.py`."""
