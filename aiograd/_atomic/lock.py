"""The one lock around state that passes and threads share: `.grad`s, versions and lazily made objects.

It is reentrant because a finalizer or signal handler may run tensor code while it is held.
"""

import os
import threading

LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A child must not inherit half a commit.
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
