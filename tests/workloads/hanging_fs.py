"""hanging_fs.py DIRECTORY FILE OPERATION: a FUSE file system that stops responding.

It serves FILE under any name in DIRECTORY. After a line on standard input it still reads requests
of type OPERATION, which puts their callers into uninterruptible sleep, and never replies.
"""

import ctypes
import errno
import os
import select
import struct
import sys

LOOKUP, FORGET, GETATTR, OPEN, READ, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 14, 15, 26, 36, 42
REQUEST = struct.Struct("<IIQQ16x")

mount_point, path, operation = sys.argv[1:]
with open(path, "rb") as file:
    content = file.read()


def encode_attributes(node):
    mode = 0o040755 if node == 1 else 0o100755
    return struct.pack("<QQ44xII20x", node, len(content), mode, 1)


def build_reply(opcode, node, body):
    if opcode == INIT:
        return struct.pack("<IIIIHHI40x", 7, 31, 0, 0, 0, 0, 4096)
    if opcode == LOOKUP:
        return struct.pack("<Q32x", 2) + encode_attributes(2)
    if opcode == GETATTR:
        return bytes(16) + encode_attributes(node)
    if opcode == OPEN:
        return bytes(16)
    if opcode == READ:
        offset, size = struct.unpack_from("<8xQI", body)
        return content[offset : offset + size]
    return None


device = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other"
assert ctypes.CDLL(None).mount(b"hanging", mount_point.encode(), b"fuse", 0, options.encode()) == 0
print("mounted", flush=True)

hanging_opcode = None
while True:
    if sys.stdin in select.select([sys.stdin, device], [], [])[0]:
        if not sys.stdin.readline():
            break
        hanging_opcode = {"getattr": GETATTR, "open": OPEN, "read": READ}[operation]
        print("armed", flush=True)
        continue
    request = os.read(device, 1 << 20)
    _, opcode, unique, node = REQUEST.unpack_from(request)
    if opcode == hanging_opcode:
        print("hanging", flush=True)
    elif opcode not in (FORGET, INTERRUPT, BATCH_FORGET):
        reply = build_reply(opcode, node, request[REQUEST.size :])
        error, reply = (-errno.ENOSYS, b"") if reply is None else (0, reply)
        os.write(device, struct.pack("<IiQ", 16 + len(reply), error, unique) + reply)
