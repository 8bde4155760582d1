//! Tests of the vendors' tuning formats, of arenas' pairs, and of plain text.

use super::*;

fn chatml() -> Setup {
    Setup::new().with("template = 'chatml'\nmax_length = 9000")
}

/// Returns the row as marked text, and requires that nothing of it is lost.
#[track_caller]
fn read_whole(row: Value) -> String {
    let (text, losses) = chatml().marked_with_losses(row);
    assert_eq!(losses, "");
    text
}

#[test]
fn every_vendors_tool_use_gives_the_tokens_of_openais() {
    let schema = json!({ "type": "object", "properties": { "port": { "type": "string" } } });
    let function = json!({ "name": "tides", "description": "Times", "parameters": schema });
    let [dover, calais] = ["Dover", "Calais"].map(|port| json!({ "port": port }));
    let both = |part: &dyn Fn(&Value) -> Value| [part(&dover), part(&calais)];
    let calls = both(
        &|port| json!({ "type": "function", "function": { "name": "tides", "arguments": port.to_string() } }),
    );
    let expected = read_whole(json!({
        "tools": [{ "type": "function", "function": function }],
        "messages": [
            { "role": "system", "content": "S" },
            { "role": "user", "content": [{ "type": "text", "text": "Q" }] },
            { "role": "assistant", "tool_calls": calls },
            { "role": "tool", "tool_call_id": "a", "content": dover.to_string() },
            { "role": "tool", "tool_call_id": "b", "content": calais.to_string() },
            { "role": "assistant", "content": "A", "reasoning_content": "R" },
        ],
    }));
    assert_eq!(
        (expected.matches('⟦').count(), expected.matches("<tool_call>{").count()),
        (2, 2),
        "{expected}"
    );

    let gemini = json!({
        "systemInstruction": { "role": "ignored", "parts": [{ "text": "S" }] },
        "tools": [{ "functionDeclarations": [function] }],
        "contents": [
            { "role": "user", "parts": [{ "text": "Q" }] },
            { "role": "model", "parts": both(&|port| json!({ "functionCall": { "name": "tides", "args": port } })) },
            { "role": "user", "parts": both(&|port| json!({ "functionResponse": { "name": "tides", "response": port } })) },
            { "role": "model", "parts": [{ "text": "R", "thought": true }, { "text": "A" }] },
        ],
    });
    let bedrock = json!({
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{ "text": "S" }],
        "toolConfig": { "tools": [{ "toolSpec": { "name": "tides", "description": "Times", "inputSchema": { "json": schema } } }] },
        "messages": [
            { "role": "user", "content": [{ "text": "Q" }] },
            { "role": "assistant", "content": both(&|port| json!({ "toolUse": { "toolUseId": "a", "name": "tides", "input": port } })) },
            { "role": "user", "content": both(&|port| json!({ "toolResult": { "toolUseId": "a", "content": [{ "json": port }] } })) },
            { "role": "assistant", "content": [{ "reasoningContent": { "reasoningText": { "text": "R" } } }, { "text": "A" }] },
        ],
    });
    let anthropic = json!({
        "system": "S",
        "tools": [{ "name": "tides", "description": "Times", "input_schema": schema }],
        "messages": [
            { "role": "user", "content": "Q" },
            { "role": "assistant", "content": both(&|port| json!({ "type": "tool_use", "id": "a", "name": "tides", "input": port })) },
            { "role": "user", "content": both(&|port| json!({ "type": "tool_result", "tool_use_id": "a", "content": port.to_string() })) },
            { "role": "assistant", "content": [{ "type": "thinking", "thinking": "R" }, { "type": "text", "text": "A" }] },
        ],
    });
    let [first_call, second_call] = both(
        &|port| json!({ "from": "function_call", "value": json!({ "name": "tides", "arguments": port }).to_string() }),
    );
    let [first_result, second_result] =
        both(&|port| json!({ "from": "observation", "value": port.to_string() }));
    let sharegpt = json!({
        "system": "S",
        "tools": json!([{ "type": "function", "function": function }]).to_string(),
        "conversations": [
            { "from": "human", "content": "Q" }, first_call, second_call, first_result, second_result,
            { "from": "gpt", "value": [{ "type": "reasoning", "value": "R" }, { "type": "text", "value": "A" }] },
        ],
    });
    for row in [gemini, bedrock, anthropic, sharegpt] {
        assert_eq!(read_whole(row), expected);
    }
}

#[test]
fn an_image_is_refused_without_advice_about_pandas() {
    let row = json!([{ "messages": [{ "role": "user", "content": [{ "type": "image_url", "image_url": "a.png" }] }] }]);
    let message = chatml().rows(row).err().unwrap().to_string();
    assert!(message.contains("no vision tower") && !message.contains("pandas"), "{message}");
}

#[test]
fn every_way_to_name_the_winner_gives_the_same_pair() {
    let expected = read_whole(pair("Q", "won", "lost"));
    let arena = |winner: Value| json!({ "model_a": "m1", "model_b": "m2", "prompt": "Q", "response_a": "lost", "response_b": "won", "winner": winner });
    let model = |text| json!({ "role": "model", "parts": [{ "text": text }] });
    let candidate = |text, label| json!({ "content": [{ "text": text }], "preferenceLabel": label });
    for row in [
        arena(json!("model_b")),
        arena(json!("B")),
        arena(json!("m2")),
        json!({ "prompt": "Q", "response_0": "won", "response_1": "lost", "better_response_id": 0 }),
        json!({ "conversation_a": chat(&["Q", "lost"]), "conversation_b": chat(&["Q", "won"]), "winner": "model_b" }),
        json!({ "prompt": "[\"Q\"]", "response_a": "[\"won\"]", "response_b": "[\"lost\"]", "winner_model_a": 1, "winner_model_b": 0, "winner_tie": 0 }),
        json!({ "messages": chat(&["Q", "won"]), "rejected_response": "lost" }),
        json!({ "messages": chat(&["Q", "won"]), "rejected_messages": chat(&["Q", "lost"]) }),
        json!({ "query": "Q", "response": "won", "rejected_response": "lost" }),
        json!({ "contents": [{ "role": "user", "parts": [{ "text": "Q" }] }], "completions": [{ "score": 0, "completion": model("lost") }, { "score": 1, "completion": model("won") }] }),
        json!({ "messages": [chat(&["Q"])[0], { "role": "assistant", "candidates": [candidate("lost", "non-preferred"), candidate("won", "preferred")] }] }),
    ] {
        let setup = chatml().purpose(DataKind::Pairs);
        assert_eq!(setup.marked(setup.rows(json!([row]))), [expected.as_str()], "{row}");
        let setup = setup.purpose(DataKind::Completions);
        assert_eq!(scored_text(&setup, &row), "won<|im_end|>\n", "{row}");
    }

    let dataset = chatml()
        .rows(json!([arena(json!("tie (bothbad)")), arena(json!("a")), arena(json!("tie"))]))
        .unwrap();
    assert_eq!(dataset.summary.losses(9), ["2 rows dropped as a tie (rows 0, 2)"]);
    assert_refused(chatml().rows(json!([arena(json!(1))])), &["names neither"]);
    let unknown_sides = json!([{ "prompt": "Q", "left": "lost", "right": "won", "winner": "right" }]);
    assert_refused(
        chatml().purpose(DataKind::Completions).rows(unknown_sides.clone()),
        &["response_a = \"...\""],
    );
    let named = chatml().with("template = 'chatml'\ncolumns = { response_a = 'left', response_b = 'right' }");
    assert_eq!(named.marked(named.rows(unknown_sides)), [expected]);
}

fn scored_text(setup: &Setup, row: &Value) -> String {
    setup.tokenizer.decode(&examples(setup.rows(json!([row])))[0].completions.concat())
}

#[test]
fn advice_names_no_column_by_its_position() {
    let refusal =
        Setup::new().purpose(DataKind::Pairs).read("rows.csv", "author,question,first,second\na,b,c,d\n");
    assert_refused(refusal, &[r#"{ prompt = "question", chosen = "...", rejected = "..." }"#]);
}

#[test]
fn an_input_joins_any_prompt_that_lacks_it() {
    let expected = read_whole(json!({ "prompt": "Translate\n\nHello", "completion": "Hallo" }));
    for prompt in ["Translate", "Translate\n\nHello"] {
        assert_eq!(read_whole(json!({ "prompt": prompt, "input": "Hello", "output": "Hallo" })), expected);
    }
}

#[test]
fn a_text_file_is_prose_whose_every_token_is_scored_once() {
    let prose = "[1] It was late, and the \"harbour\" lay still.\r\n\r\nText\r\n".repeat(40);
    let setup = Setup::new().with("max_length = 50");
    let windows = examples(setup.read("book.txt", &prose));
    let scored: Vec<_> = windows.iter().flat_map(|window| window.completions.concat()).collect();
    assert_eq!(setup.tokenizer.decode(&scored), prose.replace('\r', "") + "<|im_end|>");
    assert!(windows.len() > 10 && windows.iter().all(|window| window.length() <= 50));
    assert!(windows.windows(2).all(|pair| pair[1].prompt.last() == pair[0].completions[0].last()));
    assert!(Split::whole(setup.read("book.txt", &prose).unwrap()).hold_out(0.2, 1).is_ok());

    let as_column = setup.with("max_length = 50\noverlong = 'split'");
    assert_eq!(examples(as_column.rows(json!([{ "text": prose.replace('\r', "") }]))).len(), windows.len());
    let expected = examples(as_column.rows(json!([pair("a", "b", "c")])));
    assert_eq!(examples(as_column.read("table.txt", "prompt\tchosen\trejected\na\tb\tc\n")), expected);
    assert_eq!(examples(as_column.read("lines.txt", pair("a", "b", "c").to_string())), expected);
}

#[test]
fn zstandard_is_read() {
    let setup = Setup::new();
    let line = pair("a", "b", "c").to_string();
    let compressed = zstd::encode_all(line.as_bytes(), 0).unwrap();
    assert_eq!(examples(setup.read("rows.jsonl.zst", compressed)), examples(setup.read("rows.jsonl", line)));
}

#[test]
fn prompts_keep_small_integers_and_nested_fields_beside_columns_of_any_type() {
    let setup = Setup::new().purpose(DataKind::Prompts);
    assert_refused(setup.open(&[&fixture("prompts/images.parquet")]), &["`image` is not empty"]);
    for file in ["prompts/rows.parquet", "prompts/rows.arrow"] {
        let columns = examples(setup.open(&[&fixture(file)]))[1].columns();
        assert_eq!(
            [&columns["level"], &columns["votes"], &columns["reward_model"]["ground_truth"]],
            [&json!(2), &json!(4), &json!("4")],
            "{file}"
        );
    }
}

#[test]
fn a_row_with_media_is_refused_and_an_empty_column_is_not() {
    let with = |column: &str, value: Value| json!([{ "messages": chat(&["Q", "A"]), column: value }]);
    for (column, value, reason) in [
        ("images", json!(["cat.png"]), "no vision tower"),
        ("Image", json!({ "path": "cat.png" }), "no vision tower"),
        ("audio", json!("a.wav"), "cannot train on video or audio"),
    ] {
        assert_refused(chatml().rows(with(column, value)), &[column, reason]);
    }
    for value in [json!([]), json!(null), json!("[]")] {
        assert_eq!(chatml().rows(with("videos", value)).unwrap().len(), 1);
    }
}

#[test]
fn typed_calls_loss_weights_bare_lists_and_an_arenas_repr_are_read_as_meant() {
    let call = json!({ "name": "tides", "arguments": { "port": "Dover" } });
    let asked = |turn: Value| read_whole(json!({ "messages": [{ "role": "user", "content": "Q" }, turn] }));
    assert_eq!(
        asked(
            json!({ "role": "assistant", "content": [{ "type": "tool_call", "value": call.to_string() }] })
        ),
        asked(
            json!({ "role": "assistant", "content": "", "tool_calls": [{ "type": "function", "function": call }] })
        )
    );

    let masked_by = |key: &str| {
        let mut messages = chat(&["Q", "A", "R", "B"]);
        messages[1][key] = 0.into();
        read_whole(json!({ "messages": messages }))
    };
    assert_eq!(masked_by("loss_weight"), masked_by("weight"));

    let setup = chatml();
    let [first, second] = [chat(&["Q", "A"]), chat(&["R", "B"])];
    assert_eq!(
        examples(setup.read("bare.jsonl", format!("{first}\n{second}\n"))),
        examples(setup.rows(json!([{ "messages": first }, { "messages": second }])))
    );

    let contest = |quote: &str| {
        let [prompt, a, b] = ["Q", "A", "B"].map(|text| format!("[{quote}{text}{quote}]"));
        read_whole(json!({ "prompt": prompt, "response_a": a, "response_b": b, "winner": "model_b" }))
    };
    assert_eq!(contest("'"), contest("\""));
}

#[test]
fn an_integer_beyond_64_bits_keeps_its_digits() {
    let row =
        r#"{"prompt": "25!", "answer": 15511210043330985984000000, "size": 1.5e25, "odd": 9007199254740993}"#;
    let columns = examples(Setup::new().purpose(DataKind::Prompts).read("rows.jsonl", row))[0].columns();
    assert_eq!(
        [&columns["answer"], &columns["size"], &columns["odd"]],
        [&json!("15511210043330985984000000"), &json!(1.5e25), &json!(9_007_199_254_740_993_u64)]
    );
}
