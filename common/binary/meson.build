# UNPRIVILEGED: parsers of profiled programs' files, for the examiner and the uploader only.
binary_sources = files(
  'dwarf/form.c',
  'dwarf/header.c',
  'elf/compression.c',
  'elf/debug_link.c',
  'elf/decompress.c',
  'elf/elf.c',
  'elf/handle.c',
  'elf/identify.c',
  'elf/minidebug.c',
  'elf/relocations.c',
  'elf/writer.c',
  'go/frames.c',
  'go/locate.c',
  'go/module.c',
  'go/region.c',
  'go/table.c',
  'go/values.c',
  'strip/dwarf_filter.c',
  'strip/section_filter.c',
  'strip/string_marks.c',
  'strip/strip.c',
)

binary_deps = [common_dep, libelf, nettle, zlib, zstd, dependency('liblzma'),
  dependency('libisal', static: false)]
binary_dep = declare_dependency(
  dependencies: binary_deps,
  link_with: static_library('binary', binary_sources, dependencies: binary_deps))
