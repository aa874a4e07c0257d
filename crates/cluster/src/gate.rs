//! The port of a scheduler or an executor, and who gets through it.
//!
//! A cluster with a secret lets in whoever presents it over TLS. One with none lets in only the
//! port's [`Owner`].

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::response::IntoResponse;
use hyper::body::Incoming;
use hyper::header::AUTHORIZATION;
use hyper::{Request, StatusCode, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use thence_access::tls::{Identity, TlsAcceptor};
use thence_access::{Owner, Peer, Secret, Transport, bearer, is_loopback};
use thence_error::{Error, ErrorKind, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use crate::dial::{Dialer, SECRET_CURE};
use crate::{PATIENCE, cluster_status, keep_alive};

/// The first byte that a client of TLS sends.
const TLS_HANDSHAKE: u8 = 22;

/// The files of a cluster that has a secret.
pub struct Security {
    pub secret: PathBuf,
    pub identity: Identity,
    /// The certificate authorities to trust. With none, the system's are trusted.
    pub authorities: Option<PathBuf>,
}

/// Who is let in.
enum GateRule {
    Owner(Owner),
    Secret { secret: Secret, tls: TlsAcceptor },
}

/// A listening port that authenticates each request before routing it.
pub struct Gate {
    listener: TcpListener,
    rule: Arc<GateRule>,
    pub address: SocketAddr,
    /// How this process reaches the others.
    pub dialer: Dialer,
}

impl Gate {
    pub async fn bind(address: SocketAddr, security: Option<&Security>) -> Result<Self> {
        if security.is_none() && !is_loopback(address) {
            let message = format!("{} is not loopback, so it needs a secret and TLS", address.ip());
            return Err(Error::new(ErrorKind::Usage, message)
                .help("pass --secret-file FILE, --tls-cert FILE and --tls-key FILE"));
        }
        let dialer = match security {
            Some(security) => {
                Dialer::with_secret(&security.secret, security.authorities.as_deref())?
            }
            None => Dialer::default(),
        };
        let taken = |cause| {
            Error::io(&format!("listen on {address}"), cause).help("give --bind another address")
        };
        let listener = TcpListener::bind(address).await.map_err(taken)?;
        let address = listener.local_addr().map_err(taken)?;
        let rule = match security.zip(dialer.0.as_ref()) {
            Some((security, credentials)) => GateRule::Secret {
                secret: credentials.secret.clone(),
                tls: security.identity.acceptor()?,
            },
            None => GateRule::Owner(Owner::new(address)?),
        };
        Ok(Self { listener, rule: Arc::new(rule), address, dialer })
    }

    pub async fn serve(self, routes: Router) -> Infallible {
        loop {
            match self.listener.accept().await {
                Ok((socket, _)) => {
                    _ = tokio::spawn(connection(self.rule.clone(), socket, routes.clone()))
                }
                // The process may be out of descriptors, and nothing says when one is free.
                Err(_) => sleep(PATIENCE / 100).await,
            }
        }
    }
}

impl GateRule {
    /// Does any TLS handshake, and identifies the peer. A client that does not speak TLS is still
    /// heard, so that it can be told what it lacks.
    async fn open(&self, socket: TcpStream) -> Option<(Box<dyn Transport>, Peer)> {
        match self {
            Self::Owner(owner) => {
                let peer = owner.identify(&socket);
                Some((Box::new(socket), peer))
            }
            Self::Secret { tls, .. } => {
                let mut first = [0];
                socket.peek(&mut first).await.ok()?;
                if first != [TLS_HANDSHAKE] {
                    return Some((Box::new(socket), Peer::Stranger));
                }
                Some((Box::new(tls.accept(socket).await.ok()?), Peer::Unproven))
            }
        }
    }

    fn secret(&self) -> Option<&Secret> {
        match self {
            Self::Owner(owner) => owner.token().map(|token| &token.secret),
            Self::Secret { secret, .. } => Some(secret),
        }
    }

    fn refusal(&self) -> cluster_status::GateRefusal {
        let (refused, help) = match self {
            Self::Owner(_) => (
                "it lets in only the operating-system user who started it",
                "connect as that user, or start the cluster with --secret-file, --tls-cert and --tls-key",
            ),
            Self::Secret { .. } => ("the secret is missing or wrong", SECRET_CURE),
        };
        cluster_status::GateRefusal { refused: refused.to_owned(), help: help.to_owned() }
    }
}

/// Whether a request is let in. `secret` is what a peer must present if its connection proves
/// nothing.
pub fn admits<B>(secret: Option<&Secret>, peer: Peer, request: &Request<B>) -> bool {
    // A page in the owner's browser can reach loopback, but only by HTTP/1.
    if request.version() != Version::HTTP_2 && request.uri().path() != cluster_status::PATH {
        return false;
    }
    let shown =
        request.headers().get(AUTHORIZATION).and_then(|header| bearer(header.to_str().ok()?));
    match peer {
        Peer::Owner => true,
        Peer::Stranger => false,
        Peer::Unproven => secret.zip(shown).is_some_and(|(secret, shown)| secret.matches(shown)),
    }
}

async fn connection(rule: Arc<GateRule>, socket: TcpStream, routes: Router) {
    keep_alive(&socket);
    let Ok(Some((stream, peer))) = timeout(PATIENCE, rule.open(socket)).await else { return };
    let is_admitted = AtomicBool::new(peer == Peer::Owner);
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        let verdict = if admits(rule.secret(), peer, &request) {
            Ok(routes.clone())
        } else {
            Err(rule.refusal())
        };
        if verdict.is_err() {
            tracing::debug!(path = %request.uri().path(), "request refused");
        }
        is_admitted.fetch_or(verdict.is_ok(), Ordering::Relaxed);
        async move {
            match verdict {
                Ok(routes) => routes.oneshot(request).await,
                Err(refusal) => {
                    Ok((StatusCode::FORBIDDEN, serde_json::json!(refusal).to_string())
                        .into_response())
                }
            }
        }
    });
    // There are no pings, as a client that is suspended keeps its result.
    let builder = auto::Builder::new(TokioExecutor::new());
    let mut served = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    if timeout(PATIENCE, &mut served).await.is_err() && is_admitted.load(Ordering::Relaxed) {
        _ = served.await;
    }
}
