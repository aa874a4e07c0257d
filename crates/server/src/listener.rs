//! A port, and the count of its connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use thence_files::{Error, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::{Server, TICK};

/// A client that owes a byte, or takes none, for this long is cut off.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// Past the limit, so many more are kept for a moment: to be told why, or to cancel a query.
const LOBBY: usize = 256;
const LOBBY_TIME: Duration = Duration::from_secs(3);

/// A socket, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
    pub slots: Arc<Semaphore>,
}

impl Listener {
    pub async fn bind(address: SocketAddr, flag: &str, most: usize) -> Result<Self> {
        let failed = |cause| {
            Error::io(&format!("listen on {address}"), cause)
                .help(format!("give {flag} another address"))
        };
        let socket = TcpListener::bind(address).await.map_err(failed)?;
        Ok(Self {
            address: socket.local_addr().map_err(failed)?,
            socket,
            slots: Arc::new(Semaphore::new(most)),
        })
    }

    /// Serves until the server drains, and returns when the last connection has closed. `serve` is
    /// told whether there is room for its client.
    pub async fn run<F: Future<Output = ()> + Send + 'static>(
        self,
        server: Arc<Server>,
        serve: impl Fn(Arc<Server>, TcpStream, bool) -> F,
    ) {
        let lobby = Arc::new(Semaphore::new(LOBBY));
        loop {
            let accepted = tokio::select! {
                () = server.draining() => break,
                accepted = self.socket.accept() => accepted,
            };
            let Ok((socket, _)) = accepted else {
                tokio::time::sleep(TICK).await;
                continue;
            };
            _ = socket.set_nodelay(true);
            _ = SockRef::from(&socket).set_tcp_keepalive(
                &TcpKeepalive::new().with_time(2 * PATIENCE).with_interval(PATIENCE / 3),
            );
            #[cfg(target_os = "linux")]
            let _ = SockRef::from(&socket).set_tcp_user_timeout(Some(4 * PATIENCE));
            let slot = self.slots.clone().try_acquire_owned();
            let has_room = slot.is_ok();
            let Ok(permit) = slot.or_else(|_| lobby.clone().try_acquire_owned()) else { continue };
            let served = serve(server.clone(), socket, has_room);
            tokio::spawn(async move {
                if has_room {
                    served.await
                } else {
                    _ = tokio::time::timeout(LOBBY_TIME, served).await
                }
                drop(permit);
            });
        }
        drop(self.socket);
        _ = self.slots.acquire_many(server.settings.max_connections as u32).await;
    }
}
