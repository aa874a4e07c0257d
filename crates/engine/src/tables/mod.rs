//! Tables: the statements that define and fill them, and the worker that runs their tasks.
//!
//! [`thence_store`] keeps the files and says which tasks are due. Everything that computes a row is
//! here.

mod altering;
mod backfill;
mod building;
mod commit;
mod database;
mod digests;
mod insert;
mod maintenance;
mod moving;
mod reads;
mod rereading;
mod staged;
mod statements;
mod system;
mod transaction;

pub(crate) use self::building::build;
pub use self::database::Database;
pub use self::insert::{Loader, Receipt, Retry};
pub use self::maintenance::Maintenance;
pub(crate) use self::statements::{drop_index, put, run};
pub(crate) use self::system::system_table;
pub use self::system::{Status, Watch, system_tables};
pub(crate) use self::transaction::IfChanged;
pub(crate) use self::transaction::no_savepoint;
pub use self::transaction::{Phase, Transaction, read_only};
