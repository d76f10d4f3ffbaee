clang = find_program('clang-19', 'clang')
bpftool = find_program('bpftool', dirs: ['/usr/sbin', '/sbin'])
multiarch = host_machine.cpu_family() + '-linux-gnu' # Debian's directory for asm/

compile_bpf = [clang, '-target', 'bpfel', '-mcpu=v3', '-O2', '-g', '-std=gnu17',
  '-D__TARGET_ARCH_' + {'x86_64': 'x86', 'aarch64': 'arm64'}[host_machine.cpu_family()],
  '-Wall', '-Wextra', '-Wshadow', '-Wno-unused-parameter', '-Wno-missing-field-initializers',
  get_option('werror') ? '-Werror' : [],
  '-I', meson.project_source_root(),
  '-idirafter', meson.get_external_property('sys_root', '/') / 'usr/include' / multiarch,
  '-ffile-prefix-map=' + meson.project_source_root() + '=.']

# Dead code elimination in the verifier slows each start, so these two options are compile-time
# constants, with one build for each combination. See bpf/core/kernel_types.h.
builds = {
  'sampler': ['-DSCANS=0', '-DDIRECT_READS=0'],
  'sampler_direct': ['-DSCANS=0', '-DDIRECT_READS=1'],
  'sampler_scans': ['-DSCANS=1', '-DDIRECT_READS=0'],
  'sampler_scans_direct': ['-DSCANS=1', '-DDIRECT_READS=1'],
}
sampler_skeletons = []
foreach name, flags : builds
  compiled = custom_target(name + '.bpf.o',
    input: 'sampler.bpf.c',
    output: name + '.bpf.o',
    depfile: name + '.bpf.d',
    command: [compile_bpf, flags, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'])

  # Linking strips DWARF and keeps BTF.
  linked = custom_target(name + '.o',
    input: compiled,
    output: name + '.o',
    command: [bpftool, 'gen', 'object', '@OUTPUT@', '@INPUT@'])

  sampler_skeletons += custom_target(name + '.skel.h',
    input: linked,
    output: name + '.skel.h',
    capture: true,
    command: [bpftool, 'gen', 'skeleton', '@INPUT@', 'name', name + '_bpf'])
endforeach
