//! Times and keys whose types differ between the sides.

use crate::folder::Folder;

/// The `v` that each left time gets, where the right rows are numbered from 1.
#[track_caller]
fn matches(left: &[&str], right: &[&str], flags: &str) -> String {
    let left: String = left.iter().map(|t| format!("a,{t}\n")).collect();
    let right: String = right.iter().zip(1..).map(|(t, v)| format!("a,{t},{v}\n")).collect();
    let folder = Folder::with("k,t\n".to_owned() + &left, "k,known,v\n".to_owned() + &right);
    folder.join(&format!("l.csv r.csv --select v {flags}")).join(" ").replace("\"\"", "-")
}

#[test]
fn a_known_date_waits_for_the_next_day() {
    let left = ["2024-02-01 00:00", "2024-02-01 23:59:59", "2024-02-02 00:00"];
    assert_eq!(matches(&left, &["2024-02-01"], ""), "- - 1");
    assert_eq!(matches(&left, &["2024-02-01"], "--delay 16h"), "- 1 1");
    assert_eq!(matches(&left, &["2024-02-01"], "--delay 0"), "1 1 1");
    assert_eq!(matches(&["2024-02-01"], &["2024-02-01"], ""), "1");
    assert_eq!(matches(&["2024-02-01"], &["2024-02-01 00:00", "2024-02-01 00:01"], ""), "1");
}

#[test]
fn a_repeated_hour_is_read_so_as_not_to_look_ahead() {
    let zone = "--timezone America/New_York";
    // 01:30 comes at 05:30 and again at 06:30 in UTC.
    let instants = ["2024-11-03T05:30:00Z", "2024-11-03T06:00:00Z", "2024-11-03T06:30:00Z"];
    assert_eq!(matches(&["2024-11-03 01:30"], &instants, zone), "1");
    assert_eq!(matches(&instants, &["2024-11-03 01:30"], zone), "- - 1");
}

#[test]
fn nanoseconds_and_far_years_share_an_axis() {
    let right = ["0001-01-01 00:00", "2024-01-01 00:00:00.000000002", "9999-12-31 00:00"];
    let left = ["2024-01-01 00:00:00.000000001", "2024-01-01 00:00:00.000000002", right[2]];
    assert_eq!(matches(&left, &right, ""), "1 2 3");
}

#[test]
fn large_integers_keep_every_digit() {
    let right = ["9007199254740992", "9007199254740994"];
    assert_eq!(matches(&["9007199254740993", "0.5"], &right, ""), "1 -");
    assert_eq!(matches(&["0.3"], &["0.1"], "--within 0.2"), "1");
}

#[test]
fn numbers_can_count_from_an_epoch() {
    let right = ["2024-01-01T00:00:00Z", "2024-01-01T00:00:01Z"];
    assert_eq!(matches(&["1704067200999"], &right, "--epoch left=ms"), "1");
    assert_eq!(matches(&["45291", "45292"], &["2024-01-01"], "--epoch left=excel"), "- 1");
    assert_eq!(matches(&["20240301"], &["20240229"], "--within 1d"), "1");
}

#[test]
fn keys_match_by_value_and_codes_by_text() {
    let right = "k,known,v\n7.0,1,seven\n9007199254740993,1,odd\n";
    let folder = Folder::with("k,t\n7,2\n9007199254740992,2\nNA,2\n", right);
    assert_eq!(folder.join("l.csv r.csv --select t,v"), ["2,seven", "2,", "2,"]);
    let folder = Folder::with("k,t\n007,2\n7,2\nNA,2\n", "k,known,v\n007,1,bond\nNA,1,bank\n");
    assert_eq!(folder.join("l.csv r.csv --select k,v"), ["007,bond", "7,", "NA,bank"]);
}

#[test]
fn the_summary_says_what_did_not_match() {
    let left = "k,t\na,5\n,5\nb,\nz,5\nz,6\n";
    let folder = Folder::with(left, "k,known,v\na,1,x\na,1,y\nb,,x\n");
    let (_, said) = folder.run("join l.csv r.csv --by k --at t --known known");
    for line in [
        "5 left rows: 1 matched (20%), 4 unmatched",
        "1 left row with a null key",
        "1 left row with a null time",
        "lacks 1 left key (2 rows): \"z\"",
        "1 left row had a tie",
        "1 right row with a null time",
    ] {
        assert!(said.contains(line), "{line:?} is not in: {said}");
    }
    assert_eq!(folder.run("join l.csv r.csv --by k --at t --known known --quiet").1, "");
}
