//! A stand-in for Docker's embedded DNS server, behind the same NAT rules, answers a guest.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use turnstile_lab::{eventually, load_modules};
use turnstile_pod_network::{clear, join, relay_dns_in_guest};

use crate::join::{assert_gateway_answers, join_and_crash, open};
use crate::rig::{Namespace, Node, mac_text};

const SERVER: &str = "127.0.0.11:53";
const UDP_ADDRESS: &str = "127.0.0.11:40001";
const TCP_ADDRESS: &str = "127.0.0.11:40002";
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(30));
const TOOLS: [&str; 3] = ["iptables-legacy", "iptables-nft", "nft"];
const QUERY: &[u8] = b"a query of some length";
const PORT_RANGE: &str = "cat /proc/sys/net/ipv4/ip_local_port_range";

/// Binds the server's sockets, and then adds its rules with `tool`, as dockerd does.
fn start_server(pod: &Namespace, tool: &str) -> (UdpSocket, TcpListener) {
    load_modules(&["nf_tables", "nft_compat", "nft_chain_nat", "nft_nat", "iptable_nat"]);
    load_modules(&["xt_nat", "xt_tcpudp"]);
    pod.ip("link set lo up");
    let udp = pod.within(|| UdpSocket::bind(UDP_ADDRESS)).unwrap();
    let tcp = pod.within(|| TcpListener::bind(TCP_ADDRESS)).unwrap();
    udp.set_read_timeout(TIMEOUT).unwrap();
    if tool == "nft" {
        pod.sh(&format!(
            "nft 'table ip docker-dns {{
                chain dns-dnat {{
                    type nat hook output priority -100
                    ip daddr 127.0.0.11 udp dport 53 counter dnat to {UDP_ADDRESS}
                    ip daddr 127.0.0.11 tcp dport 53 counter dnat to {TCP_ADDRESS}
                }}
                chain dns-snat {{
                    type nat hook postrouting priority 100
                    ip saddr 127.0.0.11 udp sport 40001 counter snat to :53
                    ip saddr 127.0.0.11 tcp sport 40002 counter snat to :53
                }}
            }}'"
        ));
    } else {
        pod.sh(&format!(
            "nat() {{ {tool} -w -t nat \"$@\"; }}
            for chain in OUTPUT POSTROUTING; do
                nat -N DOCKER_$chain; nat -I $chain -d 127.0.0.11 -j DOCKER_$chain
            done
            port() {{
                nat -I DOCKER_OUTPUT -d 127.0.0.11 -p $1 --dport 53 -j DNAT --to-destination $2
                nat -I DOCKER_POSTROUTING -s 127.0.0.11 -p $1 --sport ${{2#*:}} -j SNAT --to-source :53
            }}
            port udp {UDP_ADDRESS}; port tcp {TCP_ADDRESS}"
        ));
    }
    (udp, tcp)
}

fn bind(namespace: &Namespace, address: &str) -> UdpSocket {
    let socket = namespace.within(|| UdpSocket::bind(address)).unwrap();
    socket.set_read_timeout(TIMEOUT).unwrap();
    socket
}

fn connect(namespace: &Namespace, address: &str) -> TcpStream {
    let stream = namespace.within(|| TcpStream::connect(address)).unwrap();
    stream.set_read_timeout(TIMEOUT).unwrap();
    stream
}

/// Sends `query` from `client`, and has `server` reply with what `answer` makes of it.
fn exchange(
    client: &UdpSocket,
    to: &str,
    server: &UdpSocket,
    query: &[u8],
    answer: impl FnOnce(&[u8]) -> Vec<u8>,
) -> Vec<u8> {
    let mut buffer = [0; 8192];
    client.connect(to).unwrap();
    client.send(query).unwrap();
    let (len, from) = server.recv_from(&mut buffer).unwrap();
    server.send_to(&answer(&buffer[..len]), from).unwrap();
    let len = client.recv(&mut buffer).unwrap();
    buffer[..len].to_vec()
}

fn with_length(message: &[u8]) -> Vec<u8> {
    [&u16::try_from(message.len()).unwrap().to_be_bytes(), message].concat()
}

fn pass(mut from: &TcpStream, mut to: &TcpStream, bytes: &[u8]) {
    from.write_all(bytes).unwrap();
    let mut received = vec![0; bytes.len()];
    to.read_exact(&mut received).unwrap();
    assert_eq!(received, bytes);
}

/// A query of the guest's relay, over UDP.
fn frame(message: &[u8]) -> Vec<u8> {
    [&[0, 127, 0, 0, 1, 0, 9][..], &with_length(message)].concat()
}

#[test]
fn a_guests_queries_reach_the_server_and_go_upstream() {
    for tool in TOOLS {
        let node = Node::new();
        let pod = Namespace::new();
        let guest = Namespace::new();
        let mut joined = join(&pod.path).unwrap();
        assert!(!joined.has_embedded_dns());
        let (udp, tcp) = start_server(&pod, tool);
        node.connect(&pod);
        joined.refresh().unwrap();
        assert!(joined.has_embedded_dns());
        let _loopback = joined.listen_on_loopback().unwrap();

        let (from_guest, to_host) = UnixStream::pair().unwrap();
        let (to_guest, from_host) = UnixStream::pair().unwrap();
        let [from_host, to_host] = [from_host, to_host].map(OwnedFd::from).map(File::from);
        let in_guest = guest.within(|| thread::spawn(|| relay_dns_in_guest(from_host, to_host)));
        let relay = joined.dns_relay().unwrap();
        relay.wait_until_ready(&from_guest).unwrap();
        let on_host = thread::spawn(|| relay.serve(from_guest, to_guest));

        // The long answer comes in fragments.
        for (upstream, any, len) in [
            ("192.0.2.1:53", "0.0.0.0:0", 100),
            ("192.0.2.1:53", "0.0.0.0:0", 4000),
            ("[2001:db8::1]:53", "[::]:0", 100),
        ] {
            let outside = bind(&node.namespace, upstream);
            let answer = exchange(&bind(&guest, "0.0.0.0:0"), SERVER, &udp, QUERY, |query| {
                exchange(&bind(&pod, any), upstream, &outside, query, |query| {
                    assert_eq!(query, QUERY);
                    vec![7; len]
                })
            });
            assert_eq!(answer, vec![7; len], "{tool}");
        }
        for upstream in ["192.0.2.1:53", "[2001:db8::1]:53"] {
            let outside = node.namespace.within(|| TcpListener::bind(upstream)).unwrap();
            let forwarder = connect(&pod, upstream);
            pass(&outside.accept().unwrap().0, &forwarder, b"an answer");
        }
        let mut client = connect(&guest, SERVER);
        for len in [20, 30000] {
            client.write_all(&with_length(QUERY)).unwrap();
            let (mut server, _) = tcp.accept().unwrap();
            let mut query = with_length(&[0; QUERY.len()]);
            server.read_exact(&mut query).unwrap();
            assert_eq!(query, with_length(QUERY));
            pass(&server, &client, &with_length(&vec![7; len]));
        }

        drop(joined);
        on_host.join().unwrap();
        in_guest.join().unwrap().unwrap();
    }
}

#[test]
fn the_guest_keeps_its_ports_and_its_frames_and_a_drop_leaves_nothing() {
    let node = Node::new();
    let pod = Namespace::new();
    node.connect(&pod);
    pod.sh("ip link set lo up; echo 2000 65000 > /proc/sys/net/ipv4/ip_local_port_range");
    let state = || pod.sh(&format!("{PORT_RANGE}; tc qdisc; tc filter show dev eth0 ingress"));
    let before = state();
    let mut joined = join(&pod.path).unwrap();
    let tap = joined.taps()[0].clone();
    let guest = Namespace::new();
    guest.ip(&format!("link add eth0 address {} type dummy", mac_text(tap.mac)));
    guest.within(|| joined.plan().apply()).unwrap();

    let _server = start_server(&pod, "nft");
    let plan = joined.refresh().unwrap().plan.unwrap();
    guest.within(|| plan.apply()).unwrap();
    assert_eq!(pod.sh(PORT_RANGE), "61440\t65535\n");
    let ports = guest.sh(&format!("{PORT_RANGE} /proc/sys/net/ipv4/ip_local_reserved_ports"));
    assert_eq!(ports, "2000\t65000\n61440-65535\n");

    assert_gateway_answers(&pod, &tap);
    let mut queue = open(&pod, &tap);
    for (from, to) in [("192.0.2.1:53", "192.0.2.2:61439"), ("192.0.2.1:54", "192.0.2.2:61440")] {
        bind(&node.namespace, from).send_to(to.as_bytes(), to).unwrap();
        let mut frame = [0; 2048];
        eventually("the guest has the datagram", || {
            let len = queue.read(&mut frame).ok()?;
            frame[..len].ends_with(to.as_bytes()).then_some(())
        });
    }
    drop((queue, joined));
    assert_eq!(state(), before);

    join_and_crash(&pod);
    clear(&pod.path).unwrap();
    assert_eq!(state(), before.replace("2000\t65000", "32768\t60999"));
}

#[test]
fn any_other_rule_beside_dockers_is_refused() {
    for tool in TOOLS {
        let pod = Namespace::new();
        let _server = start_server(&pod, tool);
        let joined = join(&pod.path).unwrap();
        let rules: &[&str] = match tool {
            "nft" => &[
                "dns-dnat ip daddr 192.0.2.9 dnat to 127.0.0.11",
                "dns-dnat ip daddr 127.0.0.11 dnat to 192.0.2.9",
                "dns-snat ip saddr != 127.0.0.11 snat to 192.0.2.9",
            ],
            _ => &[
                "DOCKER_OUTPUT -d 192.0.2.9 -j DNAT --to-destination 127.0.0.11",
                "DOCKER_OUTPUT -d 127.0.0.11 -j DNAT --to-destination 192.0.2.9",
                "DOCKER_POSTROUTING ! -s 127.0.0.11 -j SNAT --to-source 192.0.2.9",
                "OUTPUT -j DOCKER_OUTPUT",
            ],
        };
        for rule in rules {
            let undo = if tool == "nft" {
                let listing = pod.sh(&format!("nft -ea 'add rule ip docker-dns {rule}'"));
                let handle = listing.split("# handle ").nth(1).unwrap().lines().next().unwrap();
                format!("nft delete rule ip docker-dns {} handle {handle}", &rule[..8])
            } else {
                pod.sh(&format!("{tool} -w -t nat -A {rule}"));
                format!("{tool} -w -t nat -D {rule}")
            };
            assert_eq!(joined.check_policy().expect_err(rule).kind(), ErrorKind::Unsupported);
            pod.sh(&undo);
            joined.check_policy().unwrap();
        }
    }
}

#[test]
fn bad_queries_are_bounded() {
    let pod = Namespace::new();
    let (udp, _tcp) = start_server(&pod, "nft");
    let joined = join(&pod.path).unwrap();
    let serve = || {
        let (guest, host) = UnixStream::pair().unwrap();
        guest.set_read_timeout(TIMEOUT).unwrap();
        let relay = joined.dns_relay().unwrap();
        (guest, thread::spawn(move || relay.serve(host.try_clone().unwrap(), host)))
    };

    let (mut guest, relay) = serve();
    for len in [0, 11, 4097] {
        guest.write_all(&frame(&vec![0; len])).unwrap();
        let mut answer = [0; 9];
        guest.read_exact(&mut answer).unwrap();
        assert_eq!(answer[..], frame(&[]));
    }
    guest.write_all(&[0xff; 9]).unwrap();
    relay.join().unwrap();

    let (mut guest, relay) = serve();
    guest.write_all(&frame(QUERY).repeat(70)).unwrap();
    let mut buffer = [0; 100];
    let askers: Vec<_> = (0..64).map(|_| udp.recv_from(&mut buffer).unwrap().1).collect();
    udp.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
    assert_eq!(udp.recv(&mut buffer).unwrap_err().kind(), ErrorKind::WouldBlock);
    udp.set_read_timeout(TIMEOUT).unwrap();
    udp.send_to(QUERY, askers[63]).unwrap();
    udp.recv(&mut buffer).unwrap();
    drop(joined);
    relay.join().unwrap();
}
