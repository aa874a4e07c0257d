//! A cluster in memory, which runs one task at a time.

use std::sync::{Arc, Mutex};

use arrow::array::{AsArray, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::Int64Type;
use thence_error::Result;
use thence_exchange::{
    Inbox, JobSpec, Notes, Outbox, PackedRows, Packets, ShuffleReader, Stage, StageTask, Work,
    opened_bytes,
};
use thence_files::input::Share;
use thence_runtime::{Pool, Resources};

/// The shuffle blocks that one receiver has been sent.
#[derive(Clone, Default)]
pub struct Mailbox(pub Vec<Vec<Buffer>>);

impl ShuffleReader for Mailbox {
    fn blocks(&self) -> Vec<u64> {
        self.0.iter().map(|block| block.iter().map(|packet| opened_bytes(packet)).sum()).collect()
    }

    fn open(&self, block: usize) -> Result<Packets> {
        Ok(Box::new(self.0[block].clone().into_iter().map(Ok)))
    }
}

impl Mailbox {
    pub fn inbox(&self, notes: &Notes) -> Inbox {
        Inbox::new(Arc::new(self.clone()), notes).unwrap()
    }
}

/// A job whose stages form a chain.
pub struct Network {
    pub job_spec: JobSpec,
    pool: Arc<Pool>,
    /// What each stage has sent to each of its receivers.
    pub sent: Vec<Vec<Mailbox>>,
}

impl Network {
    /// `tasks` has the number of tasks in each stage.
    pub fn new(tasks: &[usize]) -> Self {
        let stage = |(index, &tasks): (usize, _)| Stage {
            tasks,
            inputs: Vec::from_iter(index.checked_sub(1)),
        };
        let stages = tasks.iter().enumerate().map(stage).collect();
        let job_spec = JobSpec::new(Work::Query, stages, &(), Vec::new()).unwrap();
        let mailboxes = |stage| vec![Mailbox::default(); job_spec.receivers(stage)];
        let sent = (0..tasks.len()).map(mailboxes).collect();
        let pool = Arc::new(Pool::new(Resources::new(Some(1 << 30), Some(1), None)).unwrap());
        Self { job_spec, pool, sent }
    }

    /// Runs one task. If it succeeds, each of its receivers gets another shuffle block.
    pub fn run(
        &mut self,
        stage: usize,
        index: usize,
        work: impl FnOnce(&mut Outbox) -> Result<()>,
    ) -> Result<()> {
        let blocks = Mutex::new(vec![Vec::new(); self.job_spec.receivers(stage)]);
        let send = |receiver: usize, packet: Vec<u8>| {
            blocks.lock().unwrap()[receiver].push(Buffer::from_vec(packet));
            Ok(())
        };
        let task = StageTask {
            job_spec: &self.job_spec,
            stage,
            share: Share { index, count: self.job_spec.stages[stage].tasks },
            pool: self.pool.clone(),
            shuffle_readers: Vec::new(),
            send: &send,
            executor: "test",
        };
        task.attempt(|| {
            let mut outbox = Outbox::new(&task);
            outbox.begin()?;
            work(&mut outbox)?;
            outbox.finish(&index)
        })?;
        for (mailbox, block) in self.sent[stage].iter_mut().zip(blocks.into_inner().unwrap()) {
            mailbox.0.push(block);
        }
        Ok(())
    }
}

/// Returns the first column of some rows.
pub fn integers(rows: impl Iterator<Item = Result<PackedRows>>) -> Vec<i64> {
    let values = |batch: RecordBatch| batch.column(0).as_primitive::<Int64Type>().values().to_vec();
    rows.map(|rows| rows.unwrap().unpack().unwrap()).flat_map(values).collect()
}
