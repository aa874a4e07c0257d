//! The cluster's own logic, beside a real Ballista. The `thence` crate runs SQL on whole clusters.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use ballista_core::JobId;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::{AvailableVcores, GetJobStatusParams, job_status};
use ballista_scheduler::cluster::DistributionPolicy;
use ballista_scheduler::planner::DefaultDistributedPlanner;
use ballista_scheduler::state::execution_graph::{ExecutionGraph, StaticExecutionGraph};
use ballista_scheduler::state::task_manager::JobInfoCache;
use datafusion::prelude::SessionConfig;
use datafusion_proto::physical_plan::AsExecutionPlan;
use datafusion_proto::protobuf::PhysicalPlanNode;
use hyper::{Request, Version};
use thence_access::{Peer, Secret};
use thence_error::{Error, ErrorCode, ErrorKind};
use thence_exchange::{JobSpec, Stage, Work};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use crate::dial::{Address, Dialer, rpc};
use crate::gate::Gate;
use crate::leases::JobLease;
use crate::slots::OneEach;
use crate::stage::StageCodec;
use crate::stalls::Stalls;
use crate::{cluster_status, gate, scheduler, stage};

fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

fn address_of(socket: SocketAddr) -> Address {
    Address::parse(&socket.to_string()).unwrap()
}

fn one_stage(tasks: usize) -> Arc<JobSpec> {
    let stages = vec![Stage { tasks, inputs: Vec::new() }];
    Arc::new(JobSpec::new(Work::Query, stages, &(), Vec::new()).unwrap())
}

#[tokio::test]
async fn an_executor_gets_one_task_whatever_ballista_has_counted() {
    let job = |name: &str| {
        let id = JobId::from(name.to_owned());
        let plan = stage::plan(&one_stage(2), 0).unwrap();
        let config = Arc::new(SessionConfig::new_with_ballista());
        let planner = &mut DefaultDistributedPlanner::new();
        let mut graph =
            StaticExecutionGraph::new("", &id, "", "", plan, 0, config, planner, None).unwrap();
        graph.revive();
        (id, JobInfoCache::new(Box::new(graph)))
    };
    let jobs = Arc::new(HashMap::from([job("first"), job("second")]));
    let offer = async |counts: &[(&str, u32)]| {
        let executor =
            |&(id, vcores): &(&str, u32)| AvailableVcores { executor_id: id.to_owned(), vcores };
        let mut executors: Vec<_> = counts.iter().map(executor).collect();
        let bound = OneEach.bind_tasks(executors.iter_mut().collect(), jobs.clone()).await.unwrap();
        assert!(executors.iter().all(|executor| executor.vcores == 1), "all are offered again");
        let mut ids: Vec<_> = bound.into_iter().map(|(executor, _)| executor).collect();
        ids.sort();
        ids
    };
    assert_eq!(offer(&[("a", 5), ("b", 0)]).await, ["a", "b"]);
    assert!(offer(&[("a", 1), ("b", 1)]).await.is_empty());
    assert_eq!(offer(&[("a", 1), ("b", 1), ("c", 1)]).await, ["c"]);
}

#[test]
fn a_job_stalls_only_if_it_is_idle_at_three_checks_in_a_row() {
    let stalls = Stalls::default();
    let check = |idle: &[&str]| {
        stalls.record(idle.iter().map(|&id| id.to_owned()).collect());
        stalls.jobs()
    };
    assert!(check(&["a", "b"]).is_empty());
    assert!(check(&["a"]).is_empty());
    assert_eq!(check(&["a", "b"]), ["a"]);
    assert!(check(&["b"]).is_empty());
    assert_eq!(check(&["a", "b"]), ["b"]);
}

#[tokio::test]
async fn a_job_ends_with_its_lease() {
    let (sender, listening) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| scheduler(any_port(), None, 7, |address| sender.send(address).unwrap()));
    let address = address_of(listening.await.unwrap());
    let dialer = Dialer::default();
    let status = cluster_status::ask_soon(&dialer, &address, |_| false).await.unwrap();
    assert_eq!((status.executors, status.broadcast), (0, 7));

    let link = dialer.link(&address).unwrap();
    assert!(JobLease::take(&link, b"not a plan".to_vec()).await.is_err());
    let root = stage::plan(&one_stage(1), 0).unwrap();
    let mut plan = Vec::new();
    let node = PhysicalPlanNode::try_from_physical_plan(root, &StageCodec::default()).unwrap();
    node.try_encode(&mut plan).unwrap();
    let kept = JobLease::take(&link, plan.clone()).await.unwrap();
    let dropped = JobLease::take(&link, plan).await.unwrap().job;

    let has_ended = async |job: &String| {
        let request = GetJobStatusParams { job_id: job.clone() };
        let status = rpc(link.scheduler().get_job_status(request)).await.unwrap().status;
        matches!(status.and_then(|status| status.status), Some(job_status::Status::Failed(_)))
    };
    let started = Instant::now();
    while !has_ended(&dropped).await {
        assert!(started.elapsed() < Duration::from_secs(120), "the job has outlived its lease");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert!(!has_ended(&kept.job).await);
}

#[test]
fn a_peer_that_is_not_the_owner_needs_the_secret() {
    let secret = Secret::new("the-secret-of-a-cluster").unwrap();
    let admits = |secret, peer, header| {
        let request = Request::post("/").version(Version::HTTP_2).header("authorization", header);
        gate::admits(secret, peer, &request.body(()).unwrap())
    };
    let right = "Bearer the-secret-of-a-cluster";
    assert!(admits(None, Peer::Owner, ""));
    assert!(admits(Some(&secret), Peer::Unproven, right));
    assert!(!admits(Some(&secret), Peer::Stranger, right));
    assert!(!admits(None, Peer::Unproven, right));
    for wrong in ["", "Bearer ", "Bearer the-secret-of-a-cluste", "the-secret-of-a-cluster"] {
        assert!(!admits(Some(&secret), Peer::Unproven, wrong), "{wrong}");
    }
}

#[tokio::test]
async fn a_gate_takes_http_1_only_for_the_status() {
    let gate = Gate::bind(any_port(), None).await.unwrap();
    let address = address_of(gate.address);
    let dialer = gate.dialer.clone();
    tokio::spawn(gate.serve(Router::new().fallback(async || "in")));
    assert!(dialer.link(&address).unwrap().post("/other", Vec::new()).await.is_ok());
    assert_eq!(dialer.get(&address, cluster_status::PATH).await.unwrap(), "in");
    let refusal = dialer.get(&address, "/other").await.unwrap();
    assert!(serde_json::from_slice::<cluster_status::GateRefusal>(&refusal).is_ok());
}

#[tokio::test]
async fn a_gate_with_no_secret_stays_on_loopback() {
    let refusal = Gate::bind(([0, 0, 0, 0], 0).into(), None).await.err().unwrap();
    assert_eq!(refusal.kind, ErrorKind::Usage);
}

#[tokio::test]
async fn whatever_is_not_our_scheduler_is_an_error() {
    let http = |status: &str, body: &str| {
        format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
    };
    let other = "something else answers there";
    let cases = [
        (String::new(), ErrorKind::Io, other),
        ("SSH-2.0-mock\r\n".to_owned(), ErrorKind::Io, other),
        (http("404 Not Found", "<html>"), ErrorKind::Io, other),
        (http("200 OK", &" ".repeat(1 << 20)), ErrorKind::Io, other),
        (http("200 OK", r#"{"release": "0.0.0"}"#), ErrorKind::Usage, "has version 0.0.0"),
        (http("403 Forbidden", r#"{"refused": "why", "help": ""}"#), ErrorKind::Denied, ": why"),
    ];
    for (response, kind, words) in cases {
        let listener = TcpListener::bind(any_port()).await.unwrap();
        let address = address_of(listener.local_addr().unwrap());
        tokio::spawn(async move {
            let mut request = BufReader::new(listener.accept().await.unwrap().0).lines();
            while request.next_line().await.unwrap().is_some_and(|line| !line.is_empty()) {}
            _ = request.get_mut().write_all(response.as_bytes()).await;
        });
        let error =
            cluster_status::ask_soon(&Dialer::default(), &address, |_| false).await.err().unwrap();
        assert_eq!(error.kind, kind, "{}", error.message);
        assert!(error.message.contains(words), "{}", error.message);
    }
}

#[test]
fn an_error_passes_through_ballistas_text() {
    let error = Error::new(ErrorKind::Type, "thence~ \"é\"\n").coded(ErrorCode::InvalidValue);
    let text = format!("task failed: {:?}, twice", stage::wrapped(&error).to_string());
    let found = stage::unwrapped(&text).unwrap();
    assert_eq!((found.kind, found.code, found.message), (error.kind, error.code, error.message));
    assert!(stage::unwrapped("task failed").is_none());
}
