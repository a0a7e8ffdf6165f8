"""The routes, a module for each topic. `server/app.py` includes their routers."""
