//! Accepts connections on a port, and limits their number: each needs a *slot*.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use thence_access::Peer;
use thence_error::{Error, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::server::Server;
use crate::settings::ServerSettings;

/// How long a client may stall, in sending or in receiving, before it is disconnected.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// The maximum number of connections with no slot. They are kept briefly: to get a slot, to be told
/// why not, or to cancel a query.
const LOBBY: usize = 256;
const LOBBY_TIME: Duration = Duration::from_secs(3);
/// How long to wait for a slot. One may be held by a client that has closed, and whose last bytes
/// are still to be read.
const SLOT_WAIT: Duration = Duration::from_secs(1);
/// How long to wait after a failure to accept, such as when the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(25);

/// Who made a connection, and whether it counts towards the connection limit.
pub struct Visitor {
    pub peer: Peer,
    slots: Arc<Semaphore>,
    slot: OnceLock<OwnedSemaphorePermit>,
}

impl Visitor {
    pub fn has_slot(&self) -> bool {
        self.slot.get().is_some()
    }

    /// Waits briefly for a slot if the connection has none, and returns whether it then has one.
    pub async fn take_slot(&self) -> bool {
        if !self.has_slot()
            && let Ok(Ok(slot)) =
                tokio::time::timeout(SLOT_WAIT, self.slots.clone().acquire_owned()).await
        {
            _ = self.slot.set(slot);
        }
        self.has_slot()
    }
}

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
    pub slots: Arc<Semaphore>,
}

impl Listener {
    pub async fn bind(address: SocketAddr, flag: &str, settings: &ServerSettings) -> Result<Self> {
        let failed = |cause| {
            Error::io(&format!("listen on {address}"), cause)
                .help(format!("give {flag} another address"))
        };
        let socket = TcpListener::bind(address).await.map_err(failed)?;
        Ok(Self {
            address: socket.local_addr().map_err(failed)?,
            socket,
            slots: Arc::new(Semaphore::new(settings.max_connections)),
        })
    }

    /// Serves until the server drains, and returns when the last connection has closed.
    pub async fn run<F: Future<Output = ()> + Send + 'static>(
        self,
        server: Arc<Server>,
        serve: impl Fn(Arc<Server>, TcpStream, Arc<Visitor>) -> F,
    ) {
        let lobby = Arc::new(Semaphore::new(LOBBY));
        loop {
            let accepted = tokio::select! {
                () = server.context.draining.wait() => break,
                accepted = self.socket.accept() => accepted,
            };
            let Ok((socket, _)) = accepted else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            _ = socket.set_nodelay(true);
            _ = SockRef::from(&socket).set_tcp_keepalive(
                &TcpKeepalive::new().with_time(2 * PATIENCE).with_interval(PATIENCE / 3),
            );
            #[cfg(target_os = "linux")]
            let _ = SockRef::from(&socket).set_tcp_user_timeout(Some(4 * PATIENCE));
            let peer = server.access.identify(&socket);
            // Another user of the machine must not be able to crowd the owner out.
            let slot =
                self.slots.clone().try_acquire_owned().ok().filter(|_| peer != Peer::Stranger);
            let lobby_permit = match slot {
                Some(_) => None,
                None => match lobby.clone().try_acquire_owned() {
                    Ok(permit) => Some(permit),
                    Err(_) => continue,
                },
            };
            let slot = slot.map_or_else(OnceLock::new, OnceLock::from);
            let visitor = Arc::new(Visitor { peer, slots: self.slots.clone(), slot });
            let served = serve(server.clone(), socket, visitor.clone());
            tokio::spawn(async move {
                let mut served = std::pin::pin!(served);
                if let Some(_permit) = lobby_permit {
                    let has_ended = tokio::time::timeout(LOBBY_TIME, &mut served).await.is_ok();
                    if has_ended || !visitor.has_slot() {
                        return;
                    }
                }
                served.await
            });
            // In a burst, this lets finished connections give their slots back before more are
            // accepted.
            tokio::task::yield_now().await;
        }
        drop(self.socket);
        _ = self.slots.acquire_many(server.context.settings.max_connections as u32).await;
    }
}
