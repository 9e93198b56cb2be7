#!/usr/bin/env bats
# SPDX-License-Identifier: BSD-3-Clause
# Ways to use one installation, which is built from a "meson dist" tarball.
load packaging

setup_file() {
	export shared
	shared=$(mktemp -d)
	export prefix=$shared/prefix
	make_repository "$shared/git"
	meson setup "$shared/dist" "$shared/git" -Dtests=disabled -Dexamples=disabled
	meson dist -C "$shared/dist" --no-tests
	tar -xf "$shared"/dist/meson-dist/p2prma-*.tar.xz -C "$shared"
	install_from "$shared"/p2prma-* "$prefix"
	rm -rf "$shared/git" "$shared/dist" "$shared"/p2prma-* "$prefix.build"
}

teardown_file() {
	rm -rf "$shared"
}

need_cmake() {
	need cmake
	echo 'cmake_minimum_required(VERSION 4.4)' >version.cmake
	cmake -P version.cmake || cannot_run "CMake is older than 4.4"
}

# survives_unloading PLUGIN: a program opens a context through it, unloads it, and then uses the context's thread.
survives_unloading() {
	"$CC" -std=gnu23 -I"$prefix/include" "$SOURCE/tests/packaging/unload.c" -o unload
	expect 0 "the context still serves" timeout 60 ./unload "$1" "$prefix/bin/p2prma"
}

# cmake_example TARGET VERSION
cmake_example() {
	cat >CMakeLists.txt <<-END
		cmake_minimum_required(VERSION 4.4)
		project(example C)
		find_package(p2prma $2 REQUIRED)
		add_executable(put_signal put_signal.c)
		target_link_libraries(put_signal PRIVATE $1)
	END
	cmake -S . -B build -DCMAKE_PREFIX_PATH="$prefix" && cmake --build build
}

@test "pkg-config links the shared library by its soname" {
	use_prefix "$prefix"
	build_example
	needed_by put_signal | grep -x libp2prma.so.1
	greets ./put_signal
}

@test "pkg-config --static gives a program that needs no shared library" {
	use_prefix "$prefix"
	read -ra flags < <(pkg-config --static --cflags --libs p2prma)
	"$CC" -static put_signal.c -o put_signal "${flags[@]}"
	[[ $(needed_by put_signal) == "" ]]
	greets ./put_signal
}

@test "the header is strict C99 and C++17, and the example works as C++" {
	need c++
	use_prefix "$prefix"
	"$CC" -std=c99 -Wall -Wextra -Wpedantic -Werror -fsyntax-only "$prefix/include/p2prma.h"
	read -ra flags < <(pkg-config --cflags --libs p2prma)
	c++ -std=c++17 -Wall -Wextra -Wpedantic -Werror -x c++ put_signal.c -o put_signal "${flags[@]}"
	greets ./put_signal
}

@test "CMake finds the shared library, in a prefix that was moved" {
	need_cmake
	cp -a "$prefix" moved
	prefix=$PWD/moved cmake_example p2prma::p2prma 0.2
	ldd build/put_signal | grep "$PWD/moved"
	greets build/put_signal
}

@test "CMake finds the static library" {
	need_cmake
	cmake_example p2prma::static 0.2
	[[ $(needed_by build/put_signal) != *p2prma* ]]
	greets build/put_signal
}

@test "CMake takes only this series of versions, or a range that has it" {
	need_cmake
	expect 1 "compatible" cmake_example p2prma::p2prma 0.999
	expect 1 "compatible" cmake_example p2prma::p2prma 0.1
	expect 1 "compatible" cmake_example p2prma::p2prma '0.1...<0.2'
	cmake_example p2prma::p2prma 0.1...0.999
}

@test "a context outlives dlclose of the shared library" {
	survives_unloading "$(find "$prefix" -name libp2prma.so)"
}

@test "a context outlives dlclose of a plug-in that holds the static library" {
	use_prefix "$prefix"
	read -ra flags < <(pkg-config --static --libs p2prma)
	"$CC" -shared -o plugin.so -Wl,--undefined=p2prma_context_open "${flags[@]/#-lp2prma/-l:libp2prma.a}"
	[[ $(needed_by plugin.so) != *p2prma* ]]
	survives_unloading ./plugin.so
}

@test "the commands run from the prefix with no settings" {
	PATH=$prefix/bin:$PATH
	expose put_signal.c
	p2prma get handle | cmp put_signal.c
	expect 0 "p2prma-perf" p2prma-perf --version
	cmp "$SOURCE/tools/command/completion.bash" "$prefix/share/bash-completion/completions/p2prma"
	[[ -s $prefix/share/bash-completion/completions/p2prma-perf ]]
}

@test "the man pages are installed" {
	need doxygen doxygen2man help2man
	ls "$prefix"/share/man/{man1/p2prma.1,man1/p2prma-perf.1,man3/p2prma.h.3,man3/p2prma_put_signal.3}
}
