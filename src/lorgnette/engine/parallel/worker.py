"""A process of rank 1 or up, which `workers.py` starts."""

import threading

from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.system.channel import attach


def main() -> None:
    channel, inbox = attach()
    from lorgnette.engine.parallel.follower import Follower

    try:
        follower = Follower(inbox.get, channel.send)
    except (InputError, CheckpointError, OSError, MemoryError) as error:
        channel.send(error)
        threading.Event().wait()  # for rank 0 to read it
    while True:
        follower.handle(inbox.get())


if __name__ == "__main__":
    main()
