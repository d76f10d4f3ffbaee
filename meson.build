project('bobbin', 'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>= 1.0.0',
  default_options: ['c_std=gnu17', 'warning_level=2', 'buildtype=debugoptimized', 'b_pie=true'])

cc = meson.get_compiler('c')

add_project_arguments(
  '-D_GNU_SOURCE',
  '-DBOBBIN_VERSION="@0@"'.format(meson.project_version()),
  '-Wshadow', '-Wvla', '-Wformat=2', '-Wno-unused-parameter', '-Wno-missing-field-initializers',
  '-fstack-protector-strong', '-ffunction-sections', '-fdata-sections',
  language: 'c')
add_project_link_arguments('-Wl,-z,relro,-z,now', '-Wl,--gc-sections', language: 'c')

unprivileged_rpath = ''
if get_option('package')
  add_project_arguments('-D_FORTIFY_SOURCE=2', language: 'c')
  unprivileged_rpath = '$ORIGIN/../lib/bobbin'
endif

root = include_directories('.')

libelf = dependency('libelf')
nettle = dependency('nettle')
threads = dependency('threads')
xxhash = dependency('libxxhash').partial_dependency(compile_args: true) # used inline
zlib = dependency('zlib')
zstd = dependency('libzstd')

subdir('common')
subdir('format')
subdir('uploader')

# The programs find each other in their own directory, in the build tree as after installing.
executable('bobbin', 'uploader/cli/main.c', dependencies: uploader_dep, install: true,
  install_rpath: unprivileged_rpath)

if get_option('recorder').allowed()
  subdir('bpf')
  subdir('recorder')
  executable('bobbin-record', 'recorder/main.c', dependencies: recorder_dep, install: true)
  executable('bobbin-examine', 'recorder/examiner/main.c', dependencies: examiner_dep, install: true,
    install_rpath: unprivileged_rpath)
endif

subdir('packaging')
subdir('systemd')

if get_option('tests')
  subdir('tests')
endif
