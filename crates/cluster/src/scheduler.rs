//! Ballista's scheduler, with two more routes: its [`cluster_status`] and its [`leases`].

use std::net::SocketAddr;
use std::sync::Arc;

use ballista_core::config::TaskSchedulingPolicy;
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpcServer;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::{SchedulerConfig, TaskDistributionPolicy};
use ballista_scheduler::scheduler_process::create_scheduler;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use thence_error::{Error, ErrorKind, Result};

use crate::cluster_status::ClusterStatus;
use crate::gate::{Gate, Security};
use crate::leases::Leases;
use crate::slots::OneEach;
use crate::stage::StageCodec;
use crate::stalls::Stalls;
use crate::{MESSAGE_BYTES, RELEASE, SILENCE, cluster_status, leases, relay, runtime};

/// How many times a stage may fail. It starts again for each of its inputs that each lost executor
/// had a part of.
const STAGE_RUNS: usize = 12;

/// Runs a scheduler for as long as the process lives. Calls `is_up` with its address, once it
/// listens.
pub fn scheduler(
    address: SocketAddr,
    security: Option<Security>,
    broadcast: u64,
    is_up: impl FnOnce(SocketAddr),
) -> Result<()> {
    let failed = |cause: ballista_core::error::BallistaError| {
        Error::new(ErrorKind::Io, format!("cannot start the scheduler: {cause}"))
    };
    runtime(2, 64 << 20)?.block_on(async {
        let gate = Gate::bind(address, security.as_ref()).await?;
        let address = gate.address;
        let config = SchedulerConfig {
            external_host: address.ip().to_string(),
            bind_port: address.port(),
            scheduling_policy: TaskSchedulingPolicy::PushStaged,
            task_distribution: TaskDistributionPolicy::Custom(Arc::new(OneEach)),
            stage_max_failures: STAGE_RUNS,
            // Never: a result is deleted when its lease ends.
            finished_job_data_clean_up_interval_seconds: 0,
            finished_job_state_clean_up_interval_seconds: 60,
            grpc_client_max_message_size: MESSAGE_BYTES as u32,
            executor_timeout_seconds: SILENCE,
            expire_dead_executor_interval_seconds: 1,
            no_executors_grace_period_seconds: SILENCE,
            override_physical_codec: Some(Arc::new(StageCodec::default())),
            override_create_grpc_client_endpoint: Some(relay::start(gate.dialer.clone()).await?),
            ..SchedulerConfig::default()
        };
        let cluster = BallistaCluster::new_from_config(&config).await.map_err(failed)?;
        let server =
            create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, Arc::new(config))
                .await
                .map_err(failed)?;
        let executors = server.state.executor_manager.clone();
        let stalls = Stalls::default();
        tokio::spawn(stalls.clone().watch(server.state.clone()));
        let cluster_status = async move || {
            let executors = executors.get_executors_state().await.map_or(0, |states| states.len());
            let release = RELEASE.to_owned();
            let stalled = stalls.jobs();
            serde_json::json!(ClusterStatus { release, executors, broadcast, stalled }).to_string()
        };
        let leases =
            Leases { server: server.clone(), compresses: !thence_access::is_loopback(address) };
        let grpc = SchedulerGrpcServer::new(server)
            .max_decoding_message_size(MESSAGE_BYTES)
            .max_encoding_message_size(MESSAGE_BYTES);
        let routes = tonic::service::Routes::new(grpc)
            .into_axum_router()
            .route(cluster_status::PATH, axum::routing::get(cluster_status))
            .route(leases::PATH, axum::routing::post(async move |plan| leases.grant(plan)));
        is_up(address);
        match gate.serve(routes).await {}
    })
}
