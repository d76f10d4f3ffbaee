#!/usr/bin/env python3
"""Checks the direction of #include lines, and the size of directories.

Usage: check_layout.py FILE...   (paths relative to the working directory, the top of the tree)
"""

import graphlib
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

DIRECTORY_FILES_MAX = 30

# A file belongs to the component with the longest matching prefix, and may include only its own
# component and those listed for it.
ALLOWED_INCLUDES: dict[str, set[str]] = {
    "common/": set(),
    "common/binary/": {"common/"},
    "format/": {"common/"},
    "format/frame_type.h": {"format/sample_kind.h"},
    "format/runtimes/": set(),
    "format/sample_kind.h": set(),
    "bpf/abi/": {"format/frame_type.h", "format/runtimes/"},
    "bpf/": {"bpf/abi/", "format/frame_type.h", "format/runtimes/"},
    "recorder/ipc/examiner_protocol.h": {"bpf/abi/", "common/", "format/"},
    "recorder/": {"bpf/abi/", "common/", "format/", "recorder/ipc/examiner_protocol.h"},
    "recorder/examiner/": {
        "bpf/abi/",
        "common/",
        "common/binary/",
        "format/",
        "recorder/ipc/examiner_protocol.h",
    },
    "uploader/": {"common/", "common/binary/", "format/"},
}

# The only components that may include the headers of these libraries.
LIBRARY_USERS: dict[str, set[str]] = {
    r"(lib|g)elf\.h": {"common/binary/", "recorder/examiner/", "uploader/"},
    r"bpf/.*|liburing\.h": {"bpf/", "recorder/"},
    r"(curl|protobuf-c)/.*": {"uploader/"},
}

INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)', re.MULTILINE)


def find_component(path: str) -> str | None:
    return max(filter(path.startswith, ALLOWED_INCLUDES), key=len, default=None)


def is_allowed(component: str, header: str) -> bool:
    if header.endswith(".skel.h"):
        return component == "recorder/"
    target, allowed = find_component(header), ALLOWED_INCLUDES[component]
    if target in (None, component):
        return target is not None
    # Whoever may use format/ may also use the parts of it that BPF shares.
    return target in allowed or (
        target.startswith("format/") and "format/" in {component, *allowed}
    )


def find_include_errors(paths: list[str]) -> Iterator[str]:
    dependencies: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        component = find_component(path)
        if not component or not path.endswith((".c", ".h")):
            continue
        for delimiter, header in INCLUDE.findall(Path(path).read_text()):
            if delimiter == "<":
                for pattern, users in LIBRARY_USERS.items():
                    if re.fullmatch(pattern, header) and component not in users:
                        yield f"{path}: {component} may not include <{header}>"
            elif ".." in header or not is_allowed(component, header):
                yield f'{path}: {component} may not include "{header}"'
            elif Path(header).parent != Path(path).parent:
                dependencies[str(Path(path).parent)].add(str(Path(header).parent))
    try:
        graphlib.TopologicalSorter(dependencies).prepare()
    except graphlib.CycleError as error:
        yield f"include cycle among directories: {' -> '.join(reversed(error.args[1]))}"


def find_size_errors(paths: list[str]) -> Iterator[str]:
    for directory, file_count in Counter(Path(path).parent for path in paths).items():
        if file_count > DIRECTORY_FILES_MAX:
            yield f"{directory}/ has {file_count} files; the limit is {DIRECTORY_FILES_MAX}"


if __name__ == "__main__":
    errors = [*find_include_errors(sys.argv[1:]), *find_size_errors(sys.argv[1:])]
    sys.exit("\n".join(errors) or None)
