# Everything goes under the prefix, where systemd finds it if that is /usr or /usr/local.
prefix = get_option('prefix')
environment_dir = prefix / get_option('sysconfdir') / 'default'
settings = {
  'bindir': prefix / get_option('bindir'),
  'environment': environment_dir / 'bobbin',
  'spool': prefix / get_option('localstatedir') / 'spool/bobbin',
  'capabilities': 'CAP_BPF CAP_PERFMON CAP_SYS_PTRACE CAP_DAC_READ_SEARCH CAP_CHECKPOINT_RESTORE '
    + 'CAP_SYSLOG CAP_SYS_ADMIN',
  'shared': import('fs').read('shared.conf').strip(),
}

units = ['bobbin-upload.service']
if get_option('recorder').allowed()
  units += 'bobbin-record.service'
endif
foreach unit : units
  configure_file(input: unit + '.in', output: unit, configuration: settings,
    install_dir: 'lib/systemd/system')
endforeach

configure_file(input: 'tmpfiles.conf.in', output: 'bobbin.conf', configuration: settings,
  install_dir: 'lib/tmpfiles.d')
install_data('sysusers.conf', rename: 'bobbin.conf', install_dir: 'lib/sysusers.d')

# It may hold a token, and an upgrade must not replace it.
meson.add_install_script(find_program('sh'), '-c',
  'test -e "$DESTDIR$2" || install -D -m 600 "$1" "$DESTDIR$2"',
  'sh', files('environment'), settings['environment'])
