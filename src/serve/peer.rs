//! Finds which user of this machine is at the other end of a loopback connection.
//!
//! TCP has no credentials, but Linux lists each socket with its owner in /proc/net.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

/// The other end of one connection.
#[derive(Clone)]
pub(super) struct Peer {
    client: SocketAddr,
    server: Option<SocketAddr>,
    is_own_user: Arc<OnceLock<bool>>,
}

impl Peer {
    pub fn new(client: SocketAddr, server: Option<SocketAddr>) -> Self {
        Self { client, server, is_own_user: Arc::default() }
    }

    /// The answer is kept for the connection, since the list of all sockets can be long.
    pub fn is_own_user(&self) -> bool {
        *self.is_own_user.get_or_init(|| self.server.is_some_and(|server| is_own_user(self.client, server)))
    }
}

/// Returns whether the socket at `client`, which is connected to `server`, belongs to this process's user or to root.
fn is_own_user(client: SocketAddr, server: SocketAddr) -> bool {
    // The kernel writes a table in pieces, and may skip a line if other sockets close meanwhile, so a miss is tried again.
    let owner = ["/proc/net/tcp", "/proc/net/tcp6"]
        .repeat(3)
        .into_iter()
        .find_map(|table| owner_in(&std::fs::read_to_string(table).ok()?, client, server));
    owner.is_some_and(|owner| owner == 0 || owner == rustix::process::geteuid().as_raw())
}

fn owner_in(table: &str, client: SocketAddr, server: SocketAddr) -> Option<u32> {
    let canonical = |address: SocketAddr| Some((address.ip().to_canonical(), address.port()));
    table.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        // A socket that its process has closed has no inode, and is listed as root's.
        [_, local, remote, _, _, _, _, owner, _, inode, ..] if inode != "0" => {
            (address(local) == canonical(client) && address(remote) == canonical(server))
                .then(|| owner.parse().ok())?
        }
        _ => None,
    })
}

/// Reads an address such as `0100007F:1F90`, whose 32-bit words are in the machine's byte order.
fn address(written: &str) -> Option<(IpAddr, u16)> {
    let (host, port) = written.split_once(':')?;
    let word = |start| Some(u32::from_str_radix(host.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..host.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = <[u8; 4]>::try_from(&bytes[..])
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    Some((ip.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn an_open_connection_has_its_owner_and_a_closed_one_has_none() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let stream = TcpStream::connect(server).unwrap();
        let (_accepted, client) = listener.accept().unwrap();
        assert!(is_own_user(client, server));
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(is_own_user(client, server));

        let closed = "0: 0100007F:9C40 0100007F:1F90 05 00000000:00000000 03:00001770 00000000 0 0 0 3";
        assert_eq!(
            owner_in(closed, "127.0.0.1:40000".parse().unwrap(), "127.0.0.1:8080".parse().unwrap()),
            None
        );
    }

    #[test]
    fn the_clients_socket_counts_and_not_the_servers_also_behind_a_mapped_address() {
        let mapped = "0000000000000000FFFF00000100007F";
        let rest = "01 00000000:00000000 00:00000000 00000000";
        let table = format!(
            "0: {mapped}:1F90 {mapped}:9C40 {rest} 1000 0 71 1\n1: {mapped}:9C40 {mapped}:1F90 {rest} 1001 0 72 1"
        );
        assert_eq!(
            owner_in(&table, "127.0.0.1:40000".parse().unwrap(), "127.0.0.1:8080".parse().unwrap()),
            Some(1001)
        );
    }
}
