//! Tests of the file formats, and of the caches of tokens and log-probs.

use super::*;

#[test]
fn every_format_gives_the_same_tokens() {
    let setup = Setup::new();
    let expected = examples(setup.open(&[&fixture("pairs.csv")]));
    let paths: Vec<_> = fixture("tables").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(paths.len(), 13);
    for path in paths {
        assert_eq!(examples(setup.open(&[&path])), expected, "{}", path.display());
    }
}

#[test]
fn messages_and_tools_that_datasets_stores_as_json_text_are_decoded() {
    let setup = Setup::new();
    let expected = examples(setup.open(&[&fixture("mixed/rows.jsonl")]));
    for name in ["mixed/rows.parquet", "mixed/saved"] {
        assert_eq!(examples(setup.open(&[&fixture(name)])), expected, "{name}");
    }
}

#[test]
fn several_files_and_globs_are_numbered_as_one() {
    let setup = Setup::new();
    let first = setup.write("part-1.csv", "prompt,chosen,rejected\na,b,c\nd,e,f\n");
    let second = setup.write("part-2.jsonl", pair("g", "h", "i").to_string());
    let expected =
        examples(setup.rows(json!([pair("a", "b", "c"), pair("d", "e", "f"), pair("g", "h", "i")])));
    assert_eq!(examples(setup.open(&[&first, &second])), expected);
    assert_eq!(examples(setup.open(&[&setup.folder.path().join("part-*")])), expected);
    assert_refused(setup.open(&[&setup.folder.path().join("none-*")]), &["no file matches"]);
}

#[test]
fn json_is_read_however_its_records_are_joined() {
    let setup = Setup::new();
    let one = pair("a}", "b\"", "c");
    let other = pair("d", "e", "f");
    let expected = examples(setup.rows(json!([one, other])));
    let with_nan = other.to_string().replace('}', ", \"score\": NaN}");
    for text in [
        format!("\u{feff}{one}\r\n\r\n{other}"),
        format!("{one:#}\n{other:#}\n"),
        format!("{one}{other}"),
        format!("[\n{one},\n{other}\n]\n"),
        format!("{{\"data\": [{one}, {other}]}}"),
        format!("{{\"data\": [{one}, {other}], \"version\": 1}}"),
        format!("{one}\n{with_nan}\n"),
    ] {
        assert_eq!(examples(setup.read("rows.jsonl", &text)), expected, "{text}");
    }
    let deep = format!("{{\"prompt\": {}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    for (text, words) in [
        (format!("{one}\n\n{{\"prompt\": \n{other}\n"), ["line 3", "not valid JSON"]),
        (format!("{one}\n{{\"prompt\": \"a\", \"chosen\": \"b\"}}\n"), ["line 2", "no `rejected`"]),
        (format!("[{one},\n{other}"), ["line 2", "cut short"]),
        (format!("{one}\n{deep}"), ["line 2", "128 levels"]),
    ] {
        assert_refused(setup.read("rows.jsonl", text), &words);
    }
}

#[test]
fn a_damaged_table_is_refused() {
    for name in ["extras.parquet", "extras.feather", "saved/data-00000-of-00003.arrow", "lines.jsonl.gz"] {
        let setup = Setup::new();
        let bytes = fs::read(fixture("tables").join(name)).unwrap();
        let name = name.trim_start_matches("saved/");
        assert_refused(setup.read(name, &bytes[..bytes.len() * 2 / 3]), &[name]);
    }
}

#[test]
fn a_store_is_used_again_only_if_it_is_whole_and_current() {
    let setup = Setup::new();
    let rows = json!([pair("a", "b", "c")]);
    let store = setup.rows(rows.clone()).unwrap().summary_path.with_file_name("tokens.arrow");
    let expected = examples(setup.rows(rows.clone()));
    let written = || store.metadata().unwrap().modified().unwrap();
    let first_written = written();
    setup.rows(rows.clone()).unwrap();
    assert_eq!(written(), first_written);

    let valid = fs::read(&store).unwrap();
    for damaged in [
        valid[..valid.len() / 2].to_vec(),
        valid.iter().map(|&byte| if byte == 1 { 2 } else { byte }).collect(),
    ] {
        fs::write(&store, damaged).unwrap();
        assert_eq!(examples(setup.rows(rows.clone())), expected);
    }
    assert_ne!(examples(setup.rows(json!([pair("a", "b", "d")]))), expected);
    let setup = setup.with("max_length = 8\ntemplate = 'none'");
    assert_ne!(examples(setup.rows(rows.clone())), expected);
    assert_ne!(examples(setup.with("").template("{{ messages }}").rows(rows)), expected);
}

#[test]
fn cached_scores_belong_to_one_model_and_survive_only_whole() {
    let folder = TempDir::new().unwrap();
    let mut cache = ScoreCache::open(folder.path(), "model");
    cache.insert(1, &[-0.5, -1.5]);
    cache.insert(2, &[f32::NAN]);
    cache.flush().unwrap();
    cache.insert(1, &[-9.0, -9.0]);
    assert_eq!(cache.get(1), Some(vec![-0.5, -1.5]));
    // A value that is not finite serves the run that computed it, and no later one.
    assert!(cache.get(2).is_some_and(|values| values[0].is_nan()));
    drop(cache);
    assert!(ScoreCache::open(folder.path(), "model").get(2).is_none());
    assert!(ScoreCache::open(folder.path(), "model").get(1).is_some());
    assert!(ScoreCache::open(folder.path(), "another").get(1).is_none());

    let part = glob::glob(folder.path().join("logprobs/*/*.arrow").to_str().unwrap())
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    let bytes = fs::read(&part).unwrap();
    fs::write(&part, bytes.iter().map(|&byte| if byte == 0xbf { 0xbe } else { byte }).collect::<Vec<_>>())
        .unwrap();
    assert!(ScoreCache::open(folder.path(), "model").get(1).is_none());
}

#[test]
fn fifteen_hundred_flushes_leave_few_files_and_every_value() {
    let folder = TempDir::new().unwrap();
    let parts = || glob::glob(folder.path().join("logprobs/*/*.arrow").to_str().unwrap()).unwrap().flatten();
    let mut cache = ScoreCache::open(folder.path(), "model");
    for key in 0..1500 {
        cache.insert(key, &[-(key as f32); 3]);
        cache.flush().unwrap();
        assert!(parts().count() <= 16);
    }
    for cache in [&mut ScoreCache::open(folder.path(), "model"), &mut cache] {
        assert!((0..1500).all(|key| cache.get(key) == Some(vec![-(key as f32); 3])));
    }

    // A part that shrinks while it is open is a miss, and no fault.
    for part in parts() {
        fs::File::options().write(true).open(part).unwrap().set_len(0).unwrap();
    }
    assert!(cache.contains(7) && cache.get(7).is_none() && !cache.contains(7));
}
