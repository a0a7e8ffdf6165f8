"""While TMPDIR has the file `hold`, the model does not start on the first page of any upload."""

import asyncio
import os
import sys
from pathlib import Path

POLL_SECONDS = 0.01

if "serve" in sys.orig_argv:
    from lorgnette.server.page_engine import ServerPageEngine

    original_answer = ServerPageEngine._answer

    async def answer(engine, number, request):
        while number == 1 and Path(os.environ["TMPDIR"], "hold").exists():
            await asyncio.sleep(POLL_SECONDS)
        return await original_answer(engine, number, request)

    ServerPageEngine._answer = answer
