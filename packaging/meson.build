# What `meson install` adds to the programs.
docdir = get_option('datadir') / 'doc/bobbin'
install_data('../README.md', '../CHANGELOG.md', install_dir: docdir)
install_subdir('../docs', strip_directory: true, install_dir: docdir)

# Manual pages and completions come from the programs' own help, so they need a native build.
if meson.can_run_host_binaries()
  meson.add_install_script('from_help.py', meson.project_build_root() / 'bobbin',
    get_option('mandir'), get_option('datadir'))
endif

# The spool format, for other programs.
import('pkgconfig').generate(
  name: 'bobbin-format',
  description: 'Reads the spools of the Bobbin profiler',
  subdirs: 'bobbin',
  extra_cflags: '-D_DEFAULT_SOURCE',
  libraries: ['-L${libdir}', '-lbobbin-format'],
  requires: 'libzstd')
custom_target('libbobbin-format.a',
  input: [format_library, common_library],
  output: 'libbobbin-format.a',
  command: [find_program('link-format-library'), '@OUTPUT@', '@INPUT@', cc.cmd_array()],
  install: true,
  install_dir: get_option('libdir'))
install_headers('../format/counts.h', '../format/frame_type.h', '../format/sample_kind.h',
  '../format/segment.h', '../format/spool.h', subdir: 'bobbin/format')
install_headers('../common/base.h', '../common/buffer.h', '../common/cursor.h',
  '../common/identity.h', '../common/io.h', '../common/vec.h', subdir: 'bobbin/common')
