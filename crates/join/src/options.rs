//! The options of a file-to-file join, as a user gives them.

use std::path::PathBuf;
use std::sync::Arc;

use thence_error::{Error, ErrorKind, Message, Result, Setting, message};
use thence_files::input::{Frame, ReadOptions};
use thence_files::output::WriteOptions;
use thence_kernels::{Direction, Span, Zone};
use thence_runtime::Resources;

use crate::{Epoch, Strategy};

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Input {
    /// A file, a folder, a glob, or `-`.
    pub path: PathBuf,
    /// Rows in memory, which take the place of the path.
    #[serde(skip)]
    pub frame: Option<Arc<Frame>>,
    pub read: ReadOptions,
    pub epoch: Option<Epoch>,
}

/// A key column's name on each side.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct KeyNames {
    pub left: String,
    pub right: String,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct JoinOptions {
    pub left: Input,
    pub right: Input,
    pub by: Vec<KeyNames>,
    pub at: String,
    pub known: String,
    pub event: Option<String>,
    pub direction: Direction,
    pub strict: bool,
    pub delay: Option<Span>,
    pub within: Option<Span>,
    pub max_age: Option<Span>,
    /// The zone of times that have none.
    pub timezone: Option<Zone>,
    pub inner: bool,
    /// Output columns by their output names. Empty means all.
    pub select: Vec<String>,
    /// Whether the caller holds the left rows, and will put the output beside them. The output then
    /// has one row for each left row, whatever `inner` says. Its columns are the right ones (unless
    /// the right side is a frame), and then one that is null where nothing matched. For a frame,
    /// that column is the matched row's number.
    pub holds_left: bool,
    pub output: WriteOptions,
    #[serde(skip)]
    pub resources: Resources,
    /// The strategy to try first, in place of the one that the sizes suggest.
    #[serde(skip)]
    pub strategy: Option<Strategy>,
}

impl JoinOptions {
    /// Returns the warning to show, if the join looks ahead.
    pub fn look_ahead_warning(&self) -> Option<&'static str> {
        (self.direction != Direction::Backward).then_some(
            "forward and nearest joins look ahead: a row may get data known only after its time",
        )
    }

    /// Fails if some options contradict each other.
    pub fn check(&self) -> Result<()> {
        let refuse = |message: Message, help| Err(Error::new(ErrorKind::Usage, message).help(help));
        if self.left.path.as_os_str() == "-" && self.right.path.as_os_str() == "-" {
            return refuse("both sides are standard input".into(), "name a file for one of them");
        }
        for (setting, given) in
            [(Setting::Event, self.event.is_some()), (Setting::Delay, self.delay.is_some())]
        {
            if given && self.direction != Direction::Backward {
                let message = message!(
                    "{} has no meaning with {} or nearest",
                    setting,
                    Setting::Direction.to("forward")
                );
                return refuse(message, "leave out one of the two");
            }
        }
        Ok(())
    }
}
