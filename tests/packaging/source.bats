#!/usr/bin/env bats
# SPDX-License-Identifier: BSD-3-Clause
# Other ways to build from source.
# shellcheck disable=SC2154 # bats's run sets output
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

# Meson takes GCC's version from its macros, and Clang's from what --version prints.
@test "an older compiler is refused at setup, with the versions that it takes" {
	need gcc clang-22
	cat >clang-21 <<-'END'
		#!/bin/sh
		[ "$1" != --version ] || exec echo "clang version 21.1.0"
		exec clang-22 "$@"
	END
	chmod +x clang-21
	CC="gcc -U__GNUC__ -D__GNUC__=15" expect 1 "needs GCC 16 or Clang 22, or later, for C23. This is gcc 15." \
		meson setup with-gcc "$SOURCE"
	CC=$PWD/clang-21 expect 1 "This is clang 21.1.0" meson setup with-clang "$SOURCE"
}

@test "the scripts take clang-22 when cc is too old, and say so" {
	need clang-22
	mkdir bin
	printf '#!/bin/sh\nexec clang-22 -U__clang_major__ -D__clang_major__=21 "$@"\n' >bin/cc
	chmod +x bin/cc
	# shellcheck disable=SC2016 # The inner shell expands them.
	choose=(env -u CC bash -c '. "$SOURCE/tools/prepare.sh" && choose_compiler && echo "<${CC-}>"')
	PATH=$PWD/bin:$PATH expect 0 "<clang-22>" "${choose[@]}"
	[[ $output == *"needs GCC 16 or Clang 22"* ]]
	ln -sf "$(command -v clang-22)" bin/cc
	PATH=$PWD/bin:$PATH expect 0 "<>" "${choose[@]}"
}

@test "clang builds it, warnings being errors" {
	need clang-22
	CC=clang-22 install_from "$SOURCE" "$PWD/prefix" -Dwerror=true -Dman=disabled
	use_prefix "$PWD/prefix"
	readelf --string-dump=.comment "$LD_LIBRARY_PATH/libp2prma.so" | grep clang
	CC=clang-22 build_example
	greets ./put_signal
}

@test "it builds with default options where there is no rdma-core, MPI or OpenBLAS" {
	mkdir -p packages hidden/infiniband hidden/rdma
	cp "$(pkg-config --variable=pcfiledir jansson)/jansson.pc" packages
	echo '#error not installed' | tee hidden/infiniband/verbs.h hidden/rdma/rdma_cma.h
	export PKG_CONFIG_LIBDIR=$PWD/packages
	CFLAGS=-I$PWD/hidden install_from "$SOURCE" "$PWD/prefix" -Dtests=auto -Dexamples=auto
	use_prefix "$PWD/prefix"
	[[ $(ldd "$LD_LIBRARY_PATH/libp2prma.so") != *verbs* ]]
	build_example
	greets ./put_signal
	expect 1 verbs prefix/bin/p2prma info --options paths=verbs
}
