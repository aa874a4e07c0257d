//! TLS: presenting a certificate, and verifying those of others.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use thence_error::{Error, ErrorKind, Result};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::ServerCertVerifier;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig, crypto};

use crate::file_error;

pub use tokio_rustls::TlsAcceptor;

const PEM: &str = "name a file in PEM, with no password";

/// The certificate chain and private key, as PEM files, with which a server identifies itself.
pub struct Identity {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

#[allow(
    deprecated,
    reason = "ring has no post-quantum exchange, but builds with only a C compiler"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

/// Reads the certificates in a PEM file. Fails unless there is at least one.
fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let chain =
        CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    chain
        .ok()
        .filter(|chain| !chain.is_empty())
        .ok_or_else(|| file_error("cannot read a certificate", file, PEM))
}

impl Identity {
    pub fn acceptor(&self) -> Result<TlsAcceptor> {
        let chain = certificates(&self.certificate)?;
        let key = PrivateKeyDer::from_pem_file(&self.key)
            .map_err(|_| file_error("cannot read a private key", &self.key, PEM))?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("ring has them")
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .map_err(|cause| {
                let message = format!("cannot use the certificate: {cause}");
                file_error(message, &self.certificate, "give it with its own key")
            })?;
        Ok(Arc::new(config).into())
    }
}

/// The certificate authorities that a process trusts.
pub struct Trust {
    verifier: Arc<WebPkiServerVerifier>,
    connector: TlsConnector,
}

fn server_name(host: &str) -> Result<ServerName<'static>> {
    ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
        .map_err(|_| Error::new(ErrorKind::Usage, format!("{host:?} is not the name of a host")))
}

impl Trust {
    /// Trusts the authorities in the file `authorities`, or else the system's.
    pub fn new(authorities: Option<&Path>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match authorities {
            Some(file) => certificates(file)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider())
            .build()
            .map_err(|_| {
                Error::new(ErrorKind::Usage, "there is no certificate to trust")
                    .help("name a file with that of the authority, in PEM")
            })?;
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("ring has them")
            .with_webpki_verifier(verifier.clone())
            .with_no_client_auth();
        Ok(Self { verifier, connector: Arc::new(config).into() })
    }

    /// Fails unless a client with this trust would take `identity` for `host`.
    pub fn check(&self, identity: &Identity, host: &str) -> Result<()> {
        let chain = certificates(&identity.certificate)?;
        let name = server_name(host)?;
        match self.verifier.verify_server_cert(&chain[0], &chain[1..], &name, &[], UnixTime::now())
        {
            Ok(_) => Ok(()),
            Err(cause) => Err(Error::new(
                ErrorKind::Usage,
                format!("others would not trust this certificate for {host}: {cause}"),
            )
            .in_file(&identity.certificate.to_string_lossy())),
        }
    }

    pub async fn connect(&self, host: &str, socket: TcpStream) -> Result<TlsStream<TcpStream>> {
        let connecting = self.connector.connect(server_name(host)?, socket);
        connecting.await.map_err(|cause| Error::new(ErrorKind::Io, format!("TLS failed: {cause}")))
    }
}
