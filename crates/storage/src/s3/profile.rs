//! Settings and keys from the profile in `~/.aws`, which the aws-config crate reads.

use std::io;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};

#[cfg(feature = "aws")]
pub(super) use self::library::with_profile;
#[cfg(not(feature = "aws"))]
pub(super) use self::refuse_profile as with_profile;

/// A client's settings, to which the profile has added those that the environment lacks.
pub(super) struct Profiled {
    pub builder: AmazonS3Builder,
    /// Whether the environment or the profile supplies keys.
    pub has_keys: bool,
}

/// Fails if the keys may be in a profile, in a build that cannot read one.
#[cfg_attr(feature = "aws", expect(dead_code))]
pub(super) async fn refuse_profile(builder: AmazonS3Builder) -> io::Result<Profiled> {
    let has_keys = builder.get_config_value(&Key::AccessKeyId).is_some();
    let variables = ["AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"];
    let has_profile = variables.iter().any(|name| std::env::var_os(name).is_some())
        || std::env::home_dir().is_some_and(|home| home.join(".aws").exists());
    if has_profile && !has_keys {
        return Err(io::Error::other(thence_error::missing_feature("AWS profiles", "aws")));
    }
    Ok(Profiled { builder, has_keys })
}

#[cfg(feature = "aws")]
mod library {
    use std::sync::Arc;
    use std::time::{Duration, SystemTime};

    use aws_config::Region;
    use aws_config::profile::ProfileFileCredentialsProvider;
    use aws_config::provider_config::ProviderConfig;
    use aws_credential_types::Credentials;
    use aws_credential_types::provider::ProvideCredentials;
    use aws_credential_types::provider::error::CredentialsError;
    use aws_smithy_http_client::tls::Provider;
    use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
    use object_store::CredentialProvider;
    use object_store::aws::AwsCredential;
    use tokio::sync::Mutex;

    use super::{AmazonS3Builder, Key, Profiled, io};
    use crate::s3::errors::RequestFailure;

    /// The settings of object_store that a profile may have, with or without the prefix `aws_`.
    const SETTINGS: [&str; 12] = [
        "region",
        "endpoint_url",
        "endpoint",
        "virtual_hosted_style_request",
        "allow_http",
        "skip_signature",
        "unsigned_payload",
        "checksum_algorithm",
        "request_payer",
        "server_side_encryption",
        "sse_kms_key_id",
        "sse_bucket_key_enabled",
    ];

    /// Temporary keys are renewed this long before they expire.
    const RENEWAL: Duration = Duration::from_secs(60);

    pub(in crate::s3) async fn with_profile(mut builder: AmazonS3Builder) -> io::Result<Profiled> {
        let failed = |cause: &dyn std::error::Error| io::Error::other(profile_failure(cause));
        let profiles = aws_config::profile::load(
            &Default::default(),
            &Default::default(),
            &Default::default(),
            None,
        )
        .await
        .map_err(|cause| failed(&cause))?;
        for name in SETTINGS {
            let prefixed = format!("aws_{name}");
            if let Some(value) = profiles.get(name).or(profiles.get(&prefixed))
                && let Ok(key) = prefixed.parse()
                && !is_set(&builder, &key)
            {
                builder = builder.with_config(key, value);
            }
        }
        let has_keys = is_set(&builder, &Key::AccessKeyId);
        if has_keys || is_set(&builder, &Key::SkipSignature) || profiles.is_empty() {
            return Ok(Profiled { builder, has_keys });
        }
        let region = builder.get_config_value(&Key::Region).unwrap_or("us-east-1".to_owned());
        let http = aws_smithy_http_client::Builder::new()
            .tls_provider(Provider::Rustls(CryptoMode::Ring))
            .build_https();
        let config = ProviderConfig::without_region()
            .with_region(Some(Region::new(region)))
            .with_http_client(http);
        let provider = ProfileFileCredentialsProvider::builder().configure(&config).build();
        match provider.provide_credentials().await {
            Ok(keys) => {
                let keys = Arc::new(ProfileKeys { provider, latest: Mutex::new(keys) });
                Ok(Profiled { builder: builder.with_credentials(keys), has_keys: true })
            }
            // A profile that names a role must never act as the machine instead.
            Err(CredentialsError::CredentialsNotLoaded(_))
                if profiles.get("role_arn").is_none() =>
            {
                Ok(Profiled { builder, has_keys: false })
            }
            Err(cause) => Err(failed(&cause)),
        }
    }

    /// Whether a setting has a value. A switch that is off counts as having none.
    fn is_set(builder: &AmazonS3Builder, key: &Key) -> bool {
        builder.get_config_value(key).is_some_and(|value| value != "false")
    }

    fn profile_failure(error: &dyn std::error::Error) -> RequestFailure {
        let causes = std::iter::successors(Some(error), |cause| cause.source());
        let causes: Vec<String> = causes.map(ToString::to_string).collect();
        RequestFailure(format!(
            "the AWS profile cannot be used: {} (check AWS_PROFILE and the files in ~/.aws)",
            causes.join(": ").trim_end()
        ))
    }

    /// The profile's keys, which are fetched again when they are about to expire.
    #[derive(Debug)]
    struct ProfileKeys {
        provider: ProfileFileCredentialsProvider,
        latest: Mutex<Credentials>,
    }

    #[async_trait::async_trait]
    impl CredentialProvider for ProfileKeys {
        type Credential = AwsCredential;

        async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
            let mut keys = self.latest.lock().await;
            if keys.expiry().is_some_and(|expiry| expiry < SystemTime::now() + RENEWAL) {
                *keys = self.provider.provide_credentials().await.map_err(|cause| {
                    let source = Box::new(profile_failure(&cause));
                    object_store::Error::Generic { store: "S3", source }
                })?;
            }
            Ok(Arc::new(AwsCredential {
                key_id: keys.access_key_id().to_owned(),
                secret_key: keys.secret_access_key().to_owned(),
                token: keys.session_token().map(str::to_owned),
            }))
        }
    }
}
