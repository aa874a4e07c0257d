//! Who may call the routes: checks of the request's origin, its peer and its token.

use std::net::IpAddr;

use axum::http::HeaderMap;
use thence_access::{Peer, bearer, is_loopback};
use thence_error::Result;

use crate::access::{Role, stranger};
use crate::codes::{CROWDED, DENIED, UNKNOWN_USER, refuse};
use crate::listener::Visitor;
use crate::server::Server;

/// The route that anybody may call.
pub const HEALTH: &str = "/health";
/// The route that works on a full server, since it can free a connection.
pub const CANCEL: &str = "/v1/cancel";

/// Returns a header's value. A value that is not ASCII reads as empty.
pub fn header<'h>(headers: &'h HeaderMap, name: &str) -> Option<&'h str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Makes the checks that come before routing, so that a refusal says nothing about the routes.
pub async fn admit(
    server: &Server,
    visitor: &Visitor,
    path: &str,
    headers: &HeaderMap,
) -> Result<()> {
    check_origin(server, headers)?;
    if path == HEALTH {
        return Ok(());
    }
    if visitor.peer == Peer::Stranger {
        return Err(stranger());
    }
    if path != CANCEL && !visitor.take_slot().await {
        let limit = server.context.settings.max_connections;
        return Err(refuse(CROWDED, format!("too many connections: the limit is {limit}"))
            .help("try again, or give the server a larger --max-connections"));
    }
    Ok(())
}

/// Refuses requests from other sites' pages. Such a page either names its own origin, or has
/// pointed its own host name at loopback (DNS rebinding).
fn check_origin(server: &Server, headers: &HeaderMap) -> Result<()> {
    let host = header(headers, "host").unwrap_or("localhost");
    let name = host
        .rsplit_once(':')
        .filter(|parts| parts.1.parse::<u16>().is_ok())
        .map_or(host, |parts| parts.0);
    let is_named = |name: &str| {
        server.context.settings.hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(name))
    };
    let is_local = name.eq_ignore_ascii_case("localhost")
        || name.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback());
    // Off loopback the server may have any number of names, and the token is what keeps a page out.
    if !is_local && !is_named(name) && !is_named(host) && is_loopback(server.context.settings.http)
    {
        return Err(refuse(DENIED, "the Host is not a name of this server")
            .help("its operator can add one with --allow-host NAME"));
    }
    let is_own = |origin: &str| {
        origin
            .split_once("://")
            .is_some_and(|parts| parts.1.eq_ignore_ascii_case(host) || is_named(parts.1))
    };
    if header(headers, "origin").is_none_or(is_own) {
        return Ok(());
    }
    Err(refuse(DENIED, "a page of another origin may not call this server"))
}

pub fn token(headers: &HeaderMap) -> Option<&str> {
    header(headers, "authorization").and_then(bearer)
}

pub fn authenticate(server: &Server, headers: &HeaderMap, peer: Peer) -> Result<Role> {
    if peer == Peer::Owner {
        return Ok(Role::Write);
    }
    token(headers).and_then(|token| server.access.bearer(token)).ok_or_else(|| {
        let location =
            server.access.token_file().map(|file| format!("; it is in {}", file.display()));
        refuse(UNKNOWN_USER, "the token is missing or wrong")
            .help(format!("send Authorization: Bearer SECRET{}", location.unwrap_or_default()))
    })
}
