#!/usr/bin/env bats
# SPDX-License-Identifier: BSD-3-Clause
# Other ways to build from source.
load packaging

@test "a Meson project takes it as a subproject from a git URL" {
	make_repository "$PWD/upstream"
	mkdir -p user/subprojects
	mv put_signal.c user
	cat >user/subprojects/p2prma.wrap <<-END
		[wrap-git]
		url = file://$PWD/upstream
		revision = HEAD

		[provide]
		dependency_names = p2prma
	END
	cat >user/meson.build <<-END
		project('user', 'c')
		executable('put_signal', 'put_signal.c', dependencies: dependency('p2prma'))
	END
	meson setup build user --force-fallback-for=p2prma
	meson compile -C build
	ldd build/put_signal | grep "$PWD/build/subprojects/p2prma"
	greets build/put_signal
}

@test "clang builds it, warnings being errors" {
	need clang
	CC=clang install_from "$SOURCE" "$PWD/prefix" -Dwerror=true -Dman=disabled
	use_prefix "$PWD/prefix"
	readelf --string-dump=.comment "$LD_LIBRARY_PATH/libp2prma.so" | grep clang
	build_example clang
	greets ./put_signal
}

@test "it builds with default options where there is no rdma-core, MPI or OpenBLAS" {
	mkdir -p packages hidden/infiniband hidden/rdma
	for package in uuid libxxhash jansson; do
		cp "$(pkg-config --variable=pcfiledir $package)/$package.pc" packages
	done
	echo '#error not installed' | tee hidden/infiniband/verbs.h hidden/rdma/rdma_cma.h
	export PKG_CONFIG_LIBDIR=$PWD/packages
	CFLAGS=-I$PWD/hidden install_from "$SOURCE" "$PWD/prefix" -Dtests=auto -Dexamples=auto -Doptimization=0
	use_prefix "$PWD/prefix"
	[[ $(ldd "$LD_LIBRARY_PATH/libp2prma.so") != *verbs* ]]
	build_example gcc
	greets ./put_signal
	expect 1 verbs prefix/bin/p2prma info --options paths=verbs
}
