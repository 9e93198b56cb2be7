# shellcheck shell=bash
# SPDX-License-Identifier: BSD-3-Clause
# Each test builds the README's example as a user would, in a folder outside the source tree, and runs it.
# shellcheck source=tests/tools/common.bash
source "$SOURCE/tests/tools/common.bash"

# Nothing of the build that runs these tests may reach the user's, but for the compiler.
export CC=${CC:-cc}
unset CFLAGS LDFLAGS LD_LIBRARY_PATH PKG_CONFIG_PATH MESON_EXE_WRAPPER

setup()
{
	enter_scratch_folder
	cp "$SOURCE/docs/examples/put_signal.c" .
}

teardown()
{
	stop_owner TERM && remove_scratch_folder
}

# The libraries that a program or library names.
needed_by()
{
	readelf --dynamic "$1" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p'
}

# make_repository FOLDER: the source tree as it is now, committed or not, as a git repository.
make_repository()
{
	git init --quiet "$1"
	git -C "$1" --work-tree="$SOURCE" add --all
	git -C "$1" -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit --quiet --message=test
	git -C "$1" checkout --quiet .
}

# install_from TREE PREFIX OPTION...: unoptimised, which is quicker. The Debian and aarch64 builds are optimised.
install_from()
{
	meson setup "$2.build" "$1" --prefix="$2" -Dtests=disabled -Dexamples=disabled -Ddebug=false -Doptimization=0 "${@:3}"
	meson install -C "$2.build"
}

# Points pkg-config and the dynamic linker at a prefix.
use_prefix()
{
	local libdir

	libdir=$(dirname "$(find "$1" -name libp2prma.so)")
	export PKG_CONFIG_PATH=$libdir/pkgconfig LD_LIBRARY_PATH=$libdir
}

build_example()
{
	local flags

	read -ra flags < <(pkg-config --cflags --libs p2prma)
	"$CC" -Wall -Wextra -Werror put_signal.c -o put_signal "${flags[@]}"
}
