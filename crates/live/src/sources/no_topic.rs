//! The topic source of a build without Kafka, in which a job's list of topics stays empty.

use std::rc::Rc;

use thence_error::{Result, missing_feature};
use thence_runtime::Pool;

use super::{SourceDecoder, TopicContext};
use crate::operators::Lane;
use crate::shard::Shard;

#[derive(Clone, Default)]
pub struct Topics;

pub enum TopicConsumer {}

pub enum TopicLane {}

impl Topics {
    pub fn open(
        &self,
        _: usize,
        _: SourceDecoder,
        _: Option<&mut Shard>,
        _: TopicContext<'_>,
    ) -> Result<Rc<TopicConsumer>> {
        Err(missing_feature("Kafka client", "kafka"))
    }

    pub fn is_empty(&self) -> bool {
        true
    }

    pub fn get(&self, _: usize) -> Option<Rc<TopicConsumer>> {
        None
    }

    pub fn resume_with(&self, _: &[usize]) -> Result<()> {
        Ok(())
    }

    pub fn count_lanes(&self, _: &mut [usize]) {}

    pub fn partition_count(&self) -> usize {
        0
    }

    pub fn grow(&self) -> Result<()> {
        Ok(())
    }

    pub fn take_skipped(&self) -> u64 {
        0
    }
}

impl TopicConsumer {
    pub fn lanes(&self, _: Option<&Shard>, _: &Pool) -> Result<Vec<(String, Lane)>> {
        match *self {}
    }
}

impl TopicLane {
    pub fn id(&self) -> (usize, usize) {
        match *self {}
    }

    pub fn has_ended(&self) -> bool {
        match *self {}
    }
}
