//! The size of the plans of queries over many columns.

use datafusion_common::tree_node::{TreeNode, TreeNodeRecursion};
use thence_engine::Session;
use thence_files::input::Extent;
use thence_parser::Script;
use thence_runtime::Resources;

use crate::client::with_room;

/// Counts the expressions in the plan of `query`, in which `FILE` is a file of `width` columns.
fn expressions(query: &str, width: usize) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("wide.csv");
    let names: Vec<String> = (0..width).map(|column| format!("c{column}")).collect();
    std::fs::write(&path, format!("{}\n{}\n", names.join(","), vec!["1"; width].join(",")))
        .unwrap();
    let sql = query.replace("FILE", &format!("'{}'", path.display()));
    let script = Script::parse("query", &sql).unwrap();
    let session = Session::new(Resources::new(Some(1 << 28), Some(1), None), None).unwrap();
    let planner = session.planner(Extent::Whole).unwrap();
    let (plan, _) = planner.optimized(&script.statements[0]).unwrap();
    let mut count = 0;
    plan.apply(|node| {
        count += node.expressions().len();
        Ok(TreeNodeRecursion::Continue)
    })
    .unwrap();
    count
}

#[test]
fn a_wide_star_adds_no_expression_to_the_plan() {
    with_room(|| {
        assert_eq!(expressions("FROM FILE", 400), 0);
        assert_eq!(expressions("SELECT * FROM FILE WHERE c1 > 0 ORDER BY c2", 400), 2);
        let nested = "WITH a AS (FROM FILE), b AS (FROM a WHERE c1 > 0) FROM (FROM b) ORDER BY 3";
        assert_eq!(expressions(nested, 400), 2);
    });
}
