# Packages the tree that packaging/build-packages has put in the build root.
%global _build_id_links none
%global _binary_payload w9.gzdio
%global units bobbin-record.service bobbin-upload.service

Name: bobbin
Version: %{bobbin_version}
Release: 1
Summary: Continuous eBPF profiler that exports OpenTelemetry profiles
License: MIT AND BSD-2-Clause AND BSD-3-Clause AND Zlib AND LGPL-2.1-only AND LGPL-3.0-or-later
# The libraries in /usr/lib/bobbin are private.
AutoReqProv: no
Requires: libc.so.6(GLIBC_2.34)(64bit)
Requires(post): systemd
Requires(preun): systemd
Recommends: libcurl.so.4()(64bit), ca-certificates

%description
A small privileged recorder samples the whole host into a spool of files. An
unprivileged uploader symbolizes the frames and sends them to an OTLP receiver.
The same spool can be drawn as a flame graph, or carried across an air gap.

%post
systemd-sysusers bobbin.conf
systemd-tmpfiles --create bobbin.conf
# On an upgrade, a service that the operator has disabled or stopped stays so.
action=try-restart
if [ "$1" = 1 ]; then
	action=start
	systemctl --quiet enable %{units}
fi
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload
	systemctl $action %{units} || echo "Bobbin did not start: 'sudo bobbin doctor' reports the cause." >&2
fi

%preun
if [ "$1" = 0 ]; then
	[ ! -d /run/systemd/system ] || systemctl stop %{units}
	systemctl --quiet disable %{units} || :
fi

%postun
[ ! -d /run/systemd/system ] || systemctl daemon-reload

%files
%config(noreplace) /etc/default/bobbin
/usr/bin/*
/usr/include/bobbin
/usr/lib/bobbin
/usr/lib/libbobbin-format.a
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/*
/usr/lib/tmpfiles.d/*
/usr/share/bash-completion/completions/*
/usr/share/doc/bobbin
/usr/share/man/man1/*
/usr/share/pkgconfig/*
/usr/share/zsh/site-functions/*
