#!/bin/bash
# Downloads a guest that has Soft-RoCE, and an emulator for it, through the host's APT sources. It
# installs nothing, needs no root, and borrows no library of the host's.
#
# Usage: fetch.sh PACKAGE_LIST INIT
# Leaves `root`, `vmlinuz`, `base.cpio` and `versions` in the current folder.
set -euo pipefail

mapfile -t packages < <(grep -v '^#' "$1")
init=$2
here=$PWD
root=$here/root

# In the order in which they load. A kernel may have some built in.
modules=(crc32_generic ib_core ib_uverbs udp_tunnel ip6_udp_tunnel rdma_rxe veth llc stp bridge sch_netem)

mkdir -p apt/{lists,archives}/partial
: >apt/status
apt=(
  -qq
  -o "Dir::State::lists=$here/apt/lists"
  -o "Dir::State::status=$here/apt/status"
  -o "Dir::Cache=$here/apt"
  -o "APT::Sandbox::User=$(id -un)"
  -o Debug::NoLocking=true
)
apt-get "${apt[@]}" update
apt-get "${apt[@]}" install --download-only --no-install-recommends "${packages[@]}"
kernel=$(apt-cache "${apt[@]}" depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
(cd apt/archives && apt-get "${apt[@]}" download "${kernel:?no Debian kernel is on offer}")
for package in apt/archives/*.deb; do
  dpkg-deb --extract "$package" "$root"
  sha256sum "$package" >>versions
done

find_one() {
  find "$root" -type f -path "*/$1" -print -quit
}

libraries=$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu
ln -rs "$(find_one ld-linux-x86-64.so.2)" "$root/loader"
mkdir -p guest/{bin,lib,lib64,modules,etc/libibverbs.d}
install -m 755 "$init" guest/init
cp -L "$root/loader" guest/lib64/ld-linux-x86-64.so.2
for program in busybox ip tc rdma; do
  cp "$(find_one "*bin/$program")" guest/bin
done
# What is opened at run time, and what a test program needs.
for library in librxe-rdmav\*.so libibverbs.so.1 libgcc_s.so.1 lib{dl.so.2,m.so.6,pthread.so.0,rt.so.1}; do
  find "$root" -name "$library" -exec cp -L -t guest/lib {} +
done
for file in guest/bin/{ip,tc,rdma} guest/lib/*; do
  "$root/loader" --library-path "$libraries" --list "$here/$file"
done | awk -v root="$root" '$2 == "=>" && index($3, root) == 1 { print $3 }' | sort -u |
  xargs cp -L -t guest/lib
echo 'driver rxe' >guest/etc/libibverbs.d/rxe.driver
for index in "${!modules[@]}"; do
  module=$(find_one "${modules[index]}.ko*")
  case $module in
    *.xz) guest/bin/busybox xzcat "$module" >"guest/modules/$((10 + index)).ko" ;;
    *.ko) cp "$module" "guest/modules/$((10 + index)).ko" ;;
  esac
done

(cd guest && find . | bin/busybox cpio -o -H newc -R 0:0 2>/dev/null) >base.cpio
mv "$(find_one 'vmlinuz-*')" vmlinuz
cp guest/bin/busybox busybox
rm -rf apt guest "${root:?}"/{boot,lib/modules,usr/lib/modules,usr/share/{doc,locale,man}}
