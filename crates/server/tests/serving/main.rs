//! A real server in this process, used over HTTP and the Postgres wire.

mod access;
mod background;
mod harness;
mod http;
mod limits;
mod postgres;
