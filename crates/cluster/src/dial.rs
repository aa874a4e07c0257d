//! Connecting to a scheduler or an executor. The other end is a [`Gate`](crate::gate::Gate).

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::{Context, Poll};

use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::header::{AUTHORIZATION, HOST, HeaderValue};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use thence_access::tls::Trust;
use thence_access::{Secret, Token, Transport, is_loopback};
use thence_error::{Error, ErrorKind, Result};
use tokio::net::TcpStream;
use tonic::body::Body;
use tonic::transport::{Channel, Endpoint};
use tower::Service;

use crate::{MESSAGE_BYTES, PATIENCE, keep_alive};

/// The HTTP/2 flow-control window: how many bytes of a response may be in flight.
const WINDOW: u32 = 4 << 20;
const MAX_GET_BYTES: usize = 64 << 10;

pub const SECRET_CURE: &str = "name a file with the cluster's secret in THENCE_CLUSTER_SECRET_FILE, \
    or for an executor with --secret-file";

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    /// A name or an IP address. An IPv6 address keeps its brackets.
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim().trim_start_matches("http://").trim_end_matches('/');
        match text.rsplit_once(':').map(|(host, port)| (host, port.parse())) {
            Some((host, Ok(port))) if !host.is_empty() => Ok(Self { host: host.to_owned(), port }),
            _ => {
                Err(Error::new(ErrorKind::Usage, format!("{text:?} is not a scheduler's address"))
                    .help("write a host and a port, such as 127.0.0.1:50050"))
            }
        }
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

fn not_an_address(address: &Address) -> Error {
    Error::new(ErrorKind::Usage, format!("{address} is not an address"))
}

/// The secret that a process presents, and the authorities that must vouch for whoever gets it.
pub struct Credentials {
    pub secret: Secret,
    pub trust: Trust,
}

/// Opens connections to the cluster's other processes. With credentials it speaks only TLS, and
/// with none it stays on loopback.
#[derive(Clone, Default)]
pub struct Dialer(pub Option<Arc<Credentials>>);

impl Dialer {
    pub fn with_secret(secret: &Path, authorities: Option<&Path>) -> Result<Self> {
        let credentials =
            Credentials { secret: Secret::read(secret)?, trust: Trust::new(authorities)? };
        Ok(Self(Some(Arc::new(credentials))))
    }

    /// Makes a client's dialer, from `THENCE_CLUSTER_SECRET_FILE` and `THENCE_CLUSTER_TLS_CA`.
    pub fn from_environment() -> Result<Self> {
        let file = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        match file("THENCE_CLUSTER_SECRET_FILE") {
            Some(secret) => Self::with_secret(&secret, file("THENCE_CLUSTER_TLS_CA").as_deref()),
            None => Ok(Self::default()),
        }
    }

    /// Returns the `Authorization` header for `address`. An owner's token is read each time, as a
    /// process that restarts has a new one.
    fn authorization(&self, address: &Address) -> Option<HeaderValue> {
        let secret = match &self.0 {
            Some(credentials) => credentials.secret.clone(),
            None => Token::of_port(address.port)?,
        };
        let mut header = HeaderValue::try_from(format!("Bearer {}", secret.expose())).ok()?;
        header.set_sensitive(true);
        Some(header)
    }

    /// GETs `path` on a connection of its own, and returns the response's body whatever its status.
    /// The body is empty if the other end does not answer in HTTP, or answers at too great a length.
    pub async fn get(&self, address: &Address, path: &str) -> Result<Bytes> {
        let failed = |cause: hyper::Error| Error::new(ErrorKind::Io, cause.to_string());
        let socket = TokioIo::new(self.connect(address).await?);
        let mut request = Request::get(path).header(HOST, address.to_string());
        if let Some(header) = self.authorization(address) {
            request = request.header(AUTHORIZATION, header);
        }
        let request = request.body(Body::empty()).map_err(|_| not_an_address(address))?;
        let (mut sender, connection) = http1::handshake(socket).await.map_err(failed)?;
        let exchange = async move {
            let body = sender.send_request(request).await.ok()?.into_body();
            Some(Limited::new(body, MAX_GET_BYTES).collect().await.ok()?.to_bytes())
        };
        // The connection closes when `exchange` drops the sender.
        let (body, _) = tokio::join!(exchange, connection);
        Ok(body.unwrap_or_default())
    }

    async fn connect(&self, address: &Address) -> Result<Box<dyn Transport>> {
        let failed = |cause: std::io::Error| Error::new(ErrorKind::Io, cause.to_string());
        let mut candidates: Vec<_> =
            tokio::net::lookup_host(address.to_string()).await.map_err(failed)?.collect();
        // As a destination, 0.0.0.0 is this machine.
        candidates.retain(|&to| self.0.is_some() || is_loopback(to) || to.ip().is_unspecified());
        if candidates.is_empty() {
            let message = "it is not on loopback, so it needs a secret and TLS";
            return Err(Error::new(ErrorKind::Usage, message).help(SECRET_CURE));
        }
        let mut connected = Err(std::io::ErrorKind::NotFound.into());
        for candidate in candidates {
            let attempt = tokio::time::timeout(PATIENCE / 2, TcpStream::connect(candidate)).await;
            connected = attempt.unwrap_or_else(|elapsed| Err(elapsed.into()));
            if connected.is_ok() {
                break;
            }
        }
        let socket = connected.map_err(failed)?;
        keep_alive(&socket);
        let Some(credentials) = &self.0 else { return Ok(Box::new(socket)) };
        match credentials.trust.connect(&address.host, socket).await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) => Err(error.help(
                "use a name that its certificate has, and name the certificate's authority in \
                 THENCE_CLUSTER_TLS_CA or with --tls-ca; give no secret to a cluster that has none",
            )),
        }
    }

    /// Returns a link that connects at its first request, and again after a failure. Call this
    /// within a runtime.
    pub fn link(&self, address: &Address) -> Result<Link> {
        let endpoint = Endpoint::from_shared(format!("http://{address}"))
            .map_err(|_| not_an_address(address))?
            .connect_timeout(2 * PATIENCE)
            .initial_connection_window_size(WINDOW)
            .initial_stream_window_size(WINDOW);
        let dialer = self.clone();
        let to = address.clone();
        let connector = tower::service_fn(move |_| {
            let dialer = dialer.clone();
            let to = to.clone();
            async move { dialer.connect(&to).await.map(TokioIo::new) }
        });
        let channel = endpoint.connect_with_connector_lazy(connector);
        Ok(Link { channel, dialer: self.clone(), address: address.clone() })
    }
}

/// An HTTP/2 connection that adds the `Authorization` header to requests. It sets no time limit.
#[derive(Clone)]
pub struct Link {
    channel: Channel,
    dialer: Dialer,
    address: Address,
}

impl Link {
    pub fn scheduler(&self) -> SchedulerGrpcClient<Self> {
        SchedulerGrpcClient::new(self.clone())
            .max_decoding_message_size(MESSAGE_BYTES)
            .max_encoding_message_size(MESSAGE_BYTES)
    }

    /// POSTs to one of thence's routes, and returns the response's body or the reason for failure.
    pub async fn post(&self, path: &str, body: Vec<u8>) -> Result<Body, String> {
        let body = Body::new(Full::new(Bytes::from(body)));
        let request = Request::post(path).body(body).map_err(|cause| cause.to_string())?;
        match tower::ServiceExt::oneshot(self.clone(), request).await {
            Ok(response) if response.status().is_success() => Ok(response.into_body()),
            Ok(response) => Err(format!("{} has answered {}", self.address, response.status())),
            Err(cause) => Err(tonic::Status::from_error(cause.into()).message().to_owned()),
        }
    }
}

impl Service<Request<Body>> for Link {
    type Response = Response<Body>;
    type Error = tonic::transport::Error;
    type Future = <Channel as Service<Request<Body>>>::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.channel.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        if let Some(header) = self.dialer.authorization(&self.address) {
            request.headers_mut().insert(AUTHORIZATION, header);
        }
        self.channel.call(request)
    }
}

/// Waits for another process, and gives up once it has had some time to answer.
///
/// The time is counted in steps, so that a suspension of this process uses up little of it.
pub async fn patiently<T>(answer: impl Future<Output = T>) -> Result<T, String> {
    let mut answer = std::pin::pin!(answer);
    for _ in 0..6 {
        if let Ok(answer) = tokio::time::timeout(PATIENCE / 2, &mut answer).await {
            return Ok(answer);
        }
    }
    Err("it does not answer".to_owned())
}

/// Makes a gRPC call, [`patiently`].
pub async fn rpc<T>(
    call: impl Future<Output = tonic::Result<tonic::Response<T>>>,
) -> Result<T, String> {
    let answer = patiently(call).await?;
    answer.map(tonic::Response::into_inner).map_err(|status| status.message().to_owned())
}
