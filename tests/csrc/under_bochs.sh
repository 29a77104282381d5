#!/usr/bin/env bash
# Runs compare_kernels.cpp on an emulated Sapphire Rapids, for machines without AMX or VNNI.
#
# Usage: BOCHS=folder [KERNEL=vmlinuz] under_bochs.sh [build folder]
# BOCHS holds Bochs 3 and its bios/, built with --enable-x86-64 --enable-avx --enable-evex
# --enable-amx --with-nogui; Debian's build has no AMX. It needs three edits first:
# - Linux grants tiles only with XFD: in cpu/cpuid.cc, set bit 4 of EAX in leaf 0xD, subleaf 1.
# - With AMX on, it runs stale code after Linux patches itself: in cpu/icache.h, remove the early
#   `break` from handleSMC's loop over lines.
# - Its tile products don't sign-extend signed bytes: mend DPBDSS, DPBDSU and DPBDUS in cpu/avx/amx.cc.
# Debian packages: g++ isolinux syslinux-common xorriso cpio, and linux-image-cloud-amd64 unless
# KERNEL names an x86-64 image of Linux 5.16 or later.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
csrc=$here/../../csrc
kernels=$csrc/kernels/isa
bochs=$(realpath -e "$BOCHS")
kernel=$(realpath -e "${KERNEL:-$(printf '%s\n' /boot/vmlinuz-* | sort -V | tail -1)}")
build=${1:-$(mktemp -d)}
[[ ${1:-} ]] || trap 'rm -rf "$build"' EXIT
mkdir -p "$build/iso"
cd "$build"

# The flags and the link order are those of a release build by CMakeLists.txt.
compile() {
  "${CXX:-g++}" -std=gnu++20 -O3 -DNDEBUG -fPIC -fvisibility=hidden -DWARMLINE_X86 -DWARMLINE_AMX \
    -Wall -ffp-contract=off -fno-math-errno -fno-strict-aliasing -I"$csrc" "$@"
}
compile -c "$here/compare_kernels.cpp" "$csrc/kernels/amx/self_check.cpp" "$kernels/usable.cpp"
compile -c "$kernels/portable.cpp"
compile -c "$kernels/avx2.cpp" -mavx2 -mfma -mf16c
compile -c "$kernels/avx_vnni.cpp" -mavx2 -mfma -mf16c -mavxvnni
avx512=(-mavx512f -mavx512bw -mfma -Wno-uninitialized -Wno-maybe-uninitialized)
compile -c "$kernels/avx512.cpp" "${avx512[@]}"
compile -c "$kernels/avx512_vnni.cpp" "${avx512[@]}" -mavx512vnni
compile -c "$kernels/amx.cpp" "${avx512[@]}" -mavx512vnni -O2 -Wno-unused-function
compile -static -s {compare_kernels,self_check,usable,portable,avx2,avx_vnni,avx512,avx512_vnni,amx}.o \
  -o compare_kernels

# Linux panics when init exits, which would cut the output short: this one drains it first.
compile -static -s -x c++ - -o init <<'END'
#include <sys/reboot.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>
int main() {
  if (fork() == 0) return execl("/compare_kernels", "compare_kernels", nullptr);
  wait(nullptr);
  tcdrain(1);
  reboot(RB_POWER_OFF);
}
END
printf '%s\n' init compare_kernels | cpio --quiet -o -H newc >iso/initrd
cp "$kernel" iso/linux
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 iso
cat >iso/isolinux.cfg <<'END'
default linux initrd=initrd console=ttyS0,115200 quiet mitigations=off cryptomgr.notests clearcpuid=pku,fsrm
END
xorriso -report_about sorry -as mkisofs -b isolinux.bin -no-emul-boot -boot-load-size 4 \
  -boot-info-table -o boot.iso iso 2>xorriso.log

cat >bochsrc <<END
cpu: model=sapphire_rapids, ips=100000000, reset_on_triple_fault=0
megs: 256
romimage: file=$bochs/bios/BIOS-bochs-latest, options=fastboot
vgaromimage: file=$bochs/bios/VGABIOS-lgpl/VGABIOS-lgpl-latest.bin
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=serial.log
display_library: nogui
speaker: enabled=0
panic: action=fatal
log: bochs.log
END
: >serial.log
# Bochs exits with an error even after a clean power-off.
timeout --foreground -s KILL "${TIMEOUT:-900}" "$bochs/bochs" -q -f bochsrc </dev/null >bochs.out 2>&1 || true
cat serial.log
grep -q '^amx: ok' serial.log && ! grep -q FAILED serial.log || { tail bochs.out bochs.log >&2; exit 1; }
