#!/usr/bin/env bats
# SPDX-License-Identifier: BSD-3-Clause
# The Debian packages.
load packaging

# dpkg checks dependencies against a copy of this machine's database, and the files appear in /usr for this test alone.
install_privately() {
	mkdir -p database/{info,updates} root
	cp /var/lib/dpkg/status database
	PATH=$PATH:/usr/sbin:/sbin dpkg --admindir=database --instdir=root --log=/dev/null --no-triggers --install "$@" \
		2> >(grep -v 'files list file' >&2)
	mount -t overlay overlay -o "lowerdir=$PWD/root/usr:/usr" /usr
}

@test "one command builds three packages, which install and run" {
	need dpkg-buildpackage dh doxygen doxygen2man help2man
	"$SOURCE/tools/debian/build" packages
	install_privately packages/{libp2prma1,libp2prma-dev,p2prma-tools}_*.deb

	build_example
	ldd put_signal | grep -E '=> (/usr)?/lib/.*libp2prma.so.1'
	greets ./put_signal
	[[ $(command -v p2prma) == /usr/bin/p2prma ]]
	expose put_signal.c
	p2prma get handle | cmp put_signal.c
	expect 0 "p2prma-perf" p2prma-perf --version
	dpkg --contents packages/libp2prma-dev_*.deb | grep man3/p2prma_put.3.gz
	dpkg --contents packages/p2prma-tools_*.deb | grep man1/p2prma.1.gz
}
