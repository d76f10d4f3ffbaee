"""One thread holds a lock while the main thread waits for it."""

import threading
import time

ROUNDS = 40
lock = threading.Lock()
is_held, is_free = threading.Semaphore(0), threading.Semaphore(0)


def hold_lock():
    with lock:
        is_held.release()
        time.sleep(0.01)


def acquire_lock():
    with lock:
        pass


def run_holder():
    for _ in range(ROUNDS):
        hold_lock()
        is_free.acquire()


threading.Thread(target=run_holder, name="holder").start()
for _ in range(ROUNDS):
    is_held.acquire()
    acquire_lock()
    is_free.release()
