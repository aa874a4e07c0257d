//! The state that all connections share.

use std::sync::{Arc, Weak};

use thence_engine::tables::{PendingTask, ServerActivity, Status};
use thence_engine::{Catalog, PipelineCheck};
use thence_error::Result;
use thence_parser::Statement;

use crate::access::Authenticator;
use crate::context::ServerContext;
use crate::maintenance::MaintenanceState;
use crate::pipelines;
use crate::pipelines::Pipelines;
use crate::tickets::Admission;

pub struct Server {
    pub context: Arc<ServerContext>,
    pub access: Authenticator,
    pub admission: Admission,
    pub pipelines: Pipelines,
    pub maintenance: MaintenanceState,
}

impl Server {
    pub fn new(context: ServerContext, access: Authenticator) -> Arc<Self> {
        let context = Arc::new(context);
        let server = Arc::new(Self {
            access,
            admission: Admission::new(context.settings.whole.workers),
            pipelines: Pipelines::new(context.clone()),
            maintenance: MaintenanceState::default(),
            context,
        });
        _ = server.context.database.watch.set(Arc::new(Watcher(Arc::downgrade(&server))));
        server
    }
}

impl PipelineCheck for Server {
    fn check(&self, pipeline: &Statement, catalog: Catalog) -> Result<()> {
        pipelines::check(&self.context, pipeline, catalog)
    }
}

/// Answers the engine's questions about the server's pipelines and tasks.
struct Watcher(Weak<Server>);

impl ServerActivity for Watcher {
    fn pipeline(&self, name: &str) -> Option<Status> {
        self.0.upgrade()?.pipelines.status(name)
    }

    fn tasks(&self, folder: &str) -> Vec<PendingTask> {
        self.0.upgrade().map(|server| server.maintenance.pending(folder)).unwrap_or_default()
    }
}
