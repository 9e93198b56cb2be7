#!/usr/bin/env bats
# SPDX-License-Identifier: BSD-3-Clause
# A cross build for aarch64, run under qemu-user. It has only tcp, as the emulator lacks system calls that shm needs.
load packaging

sysroot=${XDG_CACHE_HOME:-$HOME/.cache}/p2prma/aarch64

# The tests start programs of their own, so the kernel has to know the emulator. This tells only this namespace.
# The static one has no plugins, whose bookkeeping aborts when a forked child starts a thread.
register_emulator() {
	mkdir formats
	mount -t binfmt_misc none formats || cannot_run "a private binfmt_misc needs Linux 6.7" || return
	printf ':aarch64:M:18:\\xb7\\x00::%s:' "$(command -v qemu-aarch64-static)" >formats/register
	export QEMU_LD_PREFIX=$sysroot
}

teardown() {
	stop_owner TERM
	! mountpoint --quiet formats || umount formats
	remove_scratch_folder
}

cross_build() {
	local libraries=$sysroot/usr/lib/aarch64-linux-gnu

	cat >cross.ini <<-END
		[binaries]
		c = ['clang-22', '--target=aarch64-linux-gnu', '--sysroot=$sysroot']
		ar = 'aarch64-linux-gnu-ar'
		strip = 'aarch64-linux-gnu-strip'
		objcopy = 'aarch64-linux-gnu-objcopy'
		pkgconfig = 'pkg-config'

		[properties]
		sys_root = '$sysroot'
		pkg_config_libdir = '$libraries/pkgconfig'
		needs_exe_wrapper = false

		[built-in options]
		c_link_args = ['-Wl,-rpath-link,$libraries:$sysroot/lib/aarch64-linux-gnu']

		[host_machine]
		system = 'linux'
		cpu_family = 'aarch64'
		cpu = 'aarch64'
		endian = 'little'
	END
	meson setup build "$SOURCE" --cross-file=cross.ini -Dverbs=enabled -Dtests=enabled -Dman=disabled -Dwerror=true \
		-Ddebug=false
	meson compile -C build
}

@test "it cross-compiles for aarch64, where the example and the tcp tests pass" {
	need clang-22 aarch64-linux-gnu-objcopy qemu-aarch64-static
	[[ -d $sysroot ]] || cannot_run "run tests/packaging/fetch-aarch64 first"
	register_emulator
	cross_build
	readelf --file-header build/lib/libp2prma.so | grep AArch64

	P2PRMA_PATHS=tcp greets build/docs/examples/put_signal
	# The emulator ignores MADV_POPULATE_WRITE, by which the library finds read-only memory, and cuts TCP_INFO, by
	# which it finds a silent host, to four bytes. It keeps a record of each page that was ever mapped, which after
	# hundreds of connections looks like a leak. What is too large or too slow for a sanitizer is so here too.
	local hidden='memory/read_only_*|networks/a_long_partition_*|networks/a_host_goes_silent_*|strangers/half_*'
	TEST_EXCLUDE="@($hidden)" TEST_SLOWDOWN=20 meson test -C build --print-errorlogs --num-processes 4 \
		--suite tcp --no-suite no_sanitizer >results || { cat results && false; }
	grep -aE 'transfers-tcp +OK' results
	grep -aoE '[0-9]+ subtests passed' results | awk '{ sum += $1 } END { print "# " sum " tcp tests passed" }' >&3
}
