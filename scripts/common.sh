# shellcheck shell=bash
# What the scripts share. Source it.

# Debian leaves mke2fs and depmod off a user's PATH, and a new rustup is not on it yet.
export PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH:/usr/sbin:/sbin
# shellcheck disable=SC2034 # The sourcing script uses it.
cache=${TURNSTILE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/turnstile}

step() { echo "==> $*" >&2; }
fail() { echo "${0##*/}: $*" >&2 && exit 1; }
have() { command -v "$1" >/dev/null; }

# Sets $scratch to a directory that goes when the script ends. It is in the cache, so that a
# finished result moves into place by a rename and an interrupted one leaves nothing.
make_scratch() {
    mkdir -p "$cache"
    scratch=$(realpath "$(mktemp -d "$cache/scratch.XXXXXX")")
    trap 'rm -rf "$scratch"' EXIT
}

# Installs those of the named packages that are missing. Nothing else asks for root.
install_packages() {
    local package missing=() as_root=()
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID)); then
        have sudo || fail "as root, run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    step "Installing ${missing[*]}"
    # One unreachable third-party source should not stop the others from serving.
    "${as_root[@]}" apt-get update -qq || true
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# Installs rustup, unless it or a recent enough Rust is there. It then obeys rust-toolchain.toml.
install_rust() {
    have rustup || { have cargo && cargo check -q -p turnstile-init; } || {
        install_packages ca-certificates curl
        step "Installing rustup, for this user"
        curl --proto '=https' -fsS https://sh.rustup.rs |
            sh -s -- -y --profile minimal --default-toolchain none
    }
}

# Installs what it takes to build Turnstile, make a guest and run it anywhere, and the named packages.
install_tools() {
    have apt-get || fail "this script is for Debian and Ubuntu. Elsewhere, install:
  rustup, a C compiler and the static C library   to build, with: cargo build
  qemu-system-x86_64                              if /dev/kvm is missing or cannot run Linux
  e2fsprogs, a static busybox, fio                to make a root image
docs/guests.md says where to get a kernel, and what the image needs."
    install_packages gcc libc6-dev qemu-system-x86 e2fsprogs fio kmod lz4 xz-utils zstd "$@"
    install_rust
}

# Builds static release programs, with these flags for Cargo, and sets $built to their directory.
build_release() {
    # A jail has no C library.
    local target=x86_64-unknown-linux-gnu
    RUSTFLAGS="-Ctarget-feature=+crt-static" cargo build --locked --release --target $target "$@"
    # shellcheck disable=SC2034 # The sourcing script uses it.
    built=${CARGO_TARGET_DIR:-target}/$target/release
}

# Runs a command that downloads packages. If the system's package lists are missing or stale, runs
# it again with fresh lists in $scratch, which takes no root.
with_package_lists() {
    "$@" && return
    step "Trying again with fresh package lists"
    mkdir -p "$scratch/apt/lists/partial"
    printf 'Dir::State::Lists "%s"; Dir::Cache "%s";\n' "$scratch/apt/lists" "$scratch/apt" \
        >"$scratch/apt/config"
    local -x APT_CONFIG=$scratch/apt/config
    apt-get update -qq || true
    "$@"
}

# Prints the first of the named packages that the distribution offers.
first_offered() {
    local package
    for package; do
        [[ $(apt-cache show "$package" 2>/dev/null) == *Filename:* ]] && echo "$package" && return
    done
    echo "the package lists have none of: $*" >&2
    return 1
}

# Prints the packages that match the pattern $1 and that the other arguments depend on.
dependencies() {
    LC_ALL=C apt-cache depends "${@:2}" | sed -n "s/^ *Depends: \($1.*\)/\1/p"
}

# Downloads packages, and unpacks them into $scratch/unpacked without installing them.
unpack_packages() {
    local archive
    (cd "$scratch" && rm -f ./*.deb && apt-get -o APT::Sandbox::User="$(id -un)" download "$@") ||
        return
    for archive in "$scratch"/*.deb; do
        dpkg-deb -x "$archive" "$scratch/unpacked" || return
    done
}
