//! Relaying the calls of Ballista's scheduler to the executors, through their gates.
//!
//! Ballista opens its own connections, which have no TLS and present no secret. All that it lets us
//! change is their `Endpoint`. So each is pointed at a port of this process, which passes the calls
//! on. That port takes only calls with a key that never leaves the process. The key is sent as the
//! user agent, which is the one header that an `Endpoint` can carry.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use ballista_core::extension::EndpointOverrideFn;
use hyper::header::USER_AGENT;
use thence_access::Secret;
use thence_error::{Error, Result, lock};
use tonic::Status;
use tonic::body::Body;
use tonic::transport::Endpoint;
use tower::ServiceExt;

use crate::PATIENCE;
use crate::dial::{Address, Dialer, Link};

struct Relay {
    key: Secret,
    dialer: Dialer,
    links: Mutex<HashMap<Address, Link>>,
}

impl Relay {
    async fn pass_on(&self, mut request: Request) -> Result<Response, Status> {
        let agent = request.headers_mut().remove(USER_AGENT);
        let key = agent.as_ref().and_then(|agent| agent.to_str().ok()?.split(' ').next());
        if !key.is_some_and(|key| self.key.matches(key)) {
            return Err(Status::permission_denied("this port is the scheduler's own"));
        }
        let unusable = |error: Error| Status::invalid_argument(error.to_string());
        let authority = request.uri().authority().map_or("", |authority| authority.as_str());
        let executor = Address::parse(authority).map_err(unusable)?;
        let known = lock(&self.links).get(&executor).cloned();
        let link = known.map_or_else(|| self.dialer.link(&executor), Ok).map_err(unusable)?;
        lock(&self.links).insert(executor.clone(), link.clone());
        match link.oneshot(request.map(Body::new)).await {
            Ok(response) => Ok(response.into_response()),
            Err(cause) => {
                lock(&self.links).remove(&executor);
                Err(Status::from_error(cause.into()))
            }
        }
    }
}

/// Starts the relay, which serves for as long as the runtime does. Returns the hook that points
/// Ballista's connections at it.
pub async fn start(dialer: Dialer) -> Result<EndpointOverrideFn> {
    let failed = |cause| Error::io("listen on loopback", cause);
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(failed)?;
    let url = format!("http://{}", listener.local_addr().map_err(failed)?);
    let key = Secret::generate();
    let relay = Arc::new(Relay { key: key.clone(), dialer, links: Mutex::default() });
    let routes = axum::Router::new().fallback(async move |request: Request| {
        relay.pass_on(request).await.unwrap_or_else(Status::into_http)
    });
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(Arc::new(move |executor: Endpoint| {
        let relayed = Endpoint::from_shared(url.clone())?.origin(executor.uri().clone());
        Ok(relayed.user_agent(key.expose())?.timeout(2 * PATIENCE))
    }))
}
