//! Asking Linux which user has the other end of a loopback connection.
//!
//! Both ends are sockets of this kernel, so the peer's is the one whose addresses are ours swapped.
//! Only a connected socket that a process still holds counts. One that has been closed lingers with
//! user 0, and a look-up that finds no connection falls back to a listener on the same port.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Protocol, Socket, Type};

/// `TCP_ESTABLISHED`, and `TCP_FIN_WAIT1` and `2`, of a client that has shut only its sending half.
const CONNECTED: [u8; 3] = [1, 4, 5];

/// Where the kernel lists its sockets.
#[derive(Clone, Copy, Debug)]
pub enum SocketTable {
    /// `sock_diag(7)`, which finds one socket at once. A kernel may lack it.
    Netlink,
    /// `/proc/net/tcp` and `tcp6`, which list them all.
    Proc,
}

struct SocketEntry {
    state: u8,
    user: u32,
    /// The socket's inode, which is 0 once no process holds the socket.
    inode: u64,
}

impl SocketEntry {
    fn holder(self) -> Option<u32> {
        (self.inode != 0 && CONNECTED.contains(&self.state)).then_some(self.user)
    }
}

/// Turns an IPv4-mapped address into plain IPv4. An IPv6 socket can be connected to an IPv4 one,
/// and then the two spell the same address differently.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

impl SocketTable {
    /// The user who holds the socket at `from` that is connected to `to`.
    pub fn user(self, from: SocketAddr, to: SocketAddr) -> Option<u32> {
        let from = canonical(from);
        let to = canonical(to);
        match self {
            Self::Netlink => ask_netlink(from, to)?.holder(),
            Self::Proc => ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().find_map(|file| {
                let text = std::fs::read_to_string(file).ok()?;
                text.lines().find_map(|line| parse_line(line, from, to)?.holder())
            }),
        }
    }
}

fn ask_netlink(from: SocketAddr, to: SocketAddr) -> Option<SocketEntry> {
    const AF_NETLINK: i32 = 16;
    const NETLINK_SOCK_DIAG: i32 = 4;
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const NLM_F_REQUEST: u16 = 1;
    const IPPROTO_TCP: u8 = 6;
    const LOOPBACK_INTERFACE: u32 = 1;
    const HEADER_BYTES: usize = 16;

    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let family = i32::from(Domain::for_address(from)) as u8;
    let any_state = [0xff; 4];
    let no_cookie = [0xff; 8];
    // `struct inet_diag_req_v2`, and before it `struct nlmsghdr`.
    let request = [
        &[family, IPPROTO_TCP, 0, 0][..],
        &any_state,
        &from.port().to_be_bytes(),
        &to.port().to_be_bytes(),
        &octets(from),
        &octets(to),
        &LOOPBACK_INTERFACE.to_ne_bytes(),
        &no_cookie,
    ]
    .concat();
    let message = [
        &((HEADER_BYTES + request.len()) as u32).to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 8],
        &request,
    ]
    .concat();

    let protocol = Some(Protocol::from(NETLINK_SOCK_DIAG));
    let mut socket = Socket::new(Domain::from(AF_NETLINK), Type::DGRAM, protocol).ok()?;
    // The kernel has answered by the time that `send` returns.
    socket.set_nonblocking(true).ok()?;
    socket.send(&message).ok()?;
    let mut answer = [0; 1024];
    let length = socket.read(&mut answer).ok()?;
    let (header, diagnosis) = answer[..length].split_at_checked(HEADER_BYTES)?;
    if header[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return None;
    }
    // `struct inet_diag_msg`.
    let word = |offset: usize| Some(u32::from_ne_bytes(*diagnosis.get(offset..)?.first_chunk()?));
    Some(SocketEntry { state: *diagnosis.get(1)?, user: word(64)?, inode: word(68)?.into() })
}

/// Parses an address in `/proc/net/tcp`: 32-bit words in the machine's byte order, then a port.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let mut octets = Vec::new();
    for start in (0..host.len()).step_by(8) {
        octets.extend(u32::from_str_radix(host.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&octets[..]) {
        Ok(octets) => IpAddr::from(Ipv4Addr::from(octets)),
        Err(_) => Ipv6Addr::from(<[u8; 16]>::try_from(octets).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

/// Parses a line of `/proc/net/tcp`, if it describes the connection from `from` to `to`.
fn parse_line(line: &str, from: SocketAddr, to: SocketAddr) -> Option<SocketEntry> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [_, local, remote, state, _, _, _, user, _, inode, ..] = fields[..] else { return None };
    if parse_address(local)? != from || parse_address(remote)? != to {
        return None;
    }
    let state = u8::from_str_radix(state, 16).ok()?;
    Some(SocketEntry { state, user: user.parse().ok()?, inode: inode.parse().ok()? })
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{Shutdown, TcpListener, TcpStream};
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn only_a_socket_that_is_held_and_connected_has_a_user() {
        let me = tempfile::tempfile().unwrap().metadata().unwrap().uid();
        let hosts = [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")];
        for (listening, dialled) in hosts {
            // The machine may have no IPv6.
            let Ok(listener) = TcpListener::bind((listening, 0)) else { continue };
            let to = listener.local_addr().unwrap();
            let Ok(client) = TcpStream::connect((dialled, to.port())) else { continue };
            let (_accepted, from) = listener.accept().unwrap();
            let tables = [SocketTable::Netlink, SocketTable::Proc];
            // A listing can skip a socket while others come and go, and a kernel may lack netlink.
            let is_mine = |table: SocketTable| (0..20).any(|_| table.user(from, to) == Some(me));
            assert!(is_mine(SocketTable::Proc), "{dialled}");
            let has_netlink = ask_netlink(to, to).is_some();
            client.shutdown(Shutdown::Write).unwrap();
            assert_eq!(tables.map(is_mine), [has_netlink, true], "{dialled}");

            assert_eq!(tables.map(|table| table.user(to, to)), [None; 2], "a listener");
            drop(client);
            assert_eq!(tables.map(|table| table.user(from, to)), [None; 2], "a closed socket");
        }
    }
}
