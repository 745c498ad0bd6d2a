#!/bin/busybox sh
# shellcheck shell=sh
# The guest's first process. It makes four Soft-RoCE adapters, rxe1 to rxe4, and runs /test/command.
#
# Adapter n lies on the interface e<n>, with 192.0.2.<n> and 2001:db8::<n>, and is plugged into the
# port p<n> of one switch. All are in one network namespace, since Soft-RoCE works in no other.
/bin/busybox mkdir -p /proc /sys /dev /tmp /applets
/bin/busybox --install -s /applets
export PATH=/bin:/applets
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
for module in /modules/*; do
  insmod "$module"
done

sysctl -q -w net.ipv4.conf.all.accept_local=1 net.ipv4.conf.all.arp_ignore=1 \
  net.ipv6.conf.default.accept_dad=0 net.ipv6.conf.default.keep_addr_on_down=1 \
  net.core.netdev_max_backlog=100000

# Every address is local, so rules must come before the local table to force packets onto the wire.
{
  echo "link set lo up"
  echo "link add switch up type bridge mcast_snooping 0"
  for n in 1 2 3 4; do
    echo "link add e$n address 02:00:00:00:00:0$n mtu 4200 type veth peer name p$n mtu 4200"
    echo "link set p$n master switch up"
    echo "link set e$n up"
  done
} | /bin/ip -batch -
family() {
  {
    echo "rule add pref 2000 lookup local"
    echo "rule del pref 0"
    for n in 1 2 3 4; do
      echo "address add $2$n/$3 dev e$n"
      echo "route add ${2}0/$3 dev e$n table 10$n"
      echo "rule add pref 50 oif e$n to $2$n lookup local"
      echo "rule add pref 100 iif lo oif e$n lookup 10$n"
    done
  } | /bin/ip "$1" -batch -
}
family -4 192.0.2. 24
family -6 2001:db8:: 64
for n in 1 2 3 4; do
  rdma link add "rxe$n" type rxe netdev "e$n"
done

# The first serial port has the kernel's log, the second the output, and the third the status.
stty -F /dev/ttyS1 -opost
cd /test && sh command >/dev/ttyS1 2>&1 </dev/null
echo $? >/dev/ttyS2
# This returns once the output has drained.
stty -F /dev/ttyS1 opost
poweroff -f
