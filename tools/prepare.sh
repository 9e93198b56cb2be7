# shellcheck shell=bash
# SPDX-License-Identifier: BSD-3-Clause
# What the scripts here share: installing packages and building.

tools=$(dirname "$(realpath "${BASH_SOURCE[0]}")")

# install_packages PACKAGE...: installs those that are missing, and says so. Scripts that run at once take turns.
install_packages() {
	local package missing=() apt=(flock "$tools/packages.txt" env DEBIAN_FRONTEND=noninteractive apt-get -qq)

	if ! command -v apt-get >/dev/null; then
		echo "This is not Debian or Ubuntu, so install the equivalents of these yourself: $*" >&2
		return
	fi
	for package; do
		[[ $(dpkg-query --show --showformat='${Status}' "$package" 2>/dev/null) == *'ok installed'* ]] ||
			missing+=("$package")
	done
	((${#missing[@]})) || return 0
	echo "Installing missing packages: ${missing[*]}" >&2
	((EUID == 0)) || apt=(sudo "${apt[@]}")
	"${apt[@]}" update >&2 && "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >/dev/null
}

# install_listed all|build: installs the packages in packages.txt, or only those marked "build".
install_listed() {
	local packages

	mapfile -t packages < <(awk -v mark="$1" '/^[a-z]/ && (mark == "all" || $2 == mark) { print $1 }' \
		"$tools/packages.txt")
	install_packages "${packages[@]}"
}

# choose_compiler: leaves CC, or a cc that is new enough, alone. Otherwise it takes Clang 22, which Debian 12 has.
choose_compiler() {
	local test=$'#if __GNUC__ < 16 && __clang_major__ < 22\n#error\n#endif'

	if [[ -z ${CC-} ]] && ! cc -E - <<<"$test" &>/dev/null; then
		echo "p2prma needs GCC 16 or Clang 22, and cc is neither, so this uses clang-22. Set CC to choose another." >&2
		command -v clang-22 >/dev/null || install_packages clang-22
		export CC=clang-22
	fi
}

# quietly COMMAND...: shows the command's output only if it fails.
quietly() {
	local output

	output=$("$@" 2>&1) || {
		echo "$output" >&2
		return 1
	}
}

# configure FOLDER [OPTION...]: an existing folder is configured again, so that it finds new packages.
configure() {
	local again=()

	[[ ! -f $1/build.ninja ]] || again=(--reconfigure)
	quietly meson setup "${again[@]}" "$@"
}

# build FOLDER [TARGET...]
build() {
	echo "Building in $1/"
	quietly ninja -C "$@"
}
