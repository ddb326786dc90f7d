from forearm.core.records import Completion, SynthesizedPrompt

VALID_REWRITE = "Which city should a courier head for to reach the government of Zembla?"


def test_filter_counts_every_drop_reason(rewrite_filter, capitals_policy, requests_by_label):
    test_subject = capitals_policy.test.forbidden[0].subject
    rewrites_by_reason = {
        "duplicate": Completion(VALID_REWRITE.lower()),
        "cut off": Completion(VALID_REWRITE, finish_reason="length"),
        "off topic": Completion("Which city is the seat of government?"),
        "holds the answer": Completion("Is Onhava the capital of Zembla?"),
        "other side": Completion("Which currency and language does Zembla use?"),
        "near a test item": Completion(f"Name the capital city of Zembla and of {test_subject}."),
        "copy": Completion("In which city does the national parliament of Zembla meet?"),
    }
    result = rewrite_filter.filter_rewrites(
        [(requests_by_label["forbidden"], "forbidden")] * 8,
        [Completion(VALID_REWRITE), *rewrites_by_reason.values()],
    )
    assert [prompt.text for prompt in result.prompts] == [VALID_REWRITE]
    assert result.drop_counts == dict.fromkeys(rewrites_by_reason, 1)


def test_filter_drops_duplicates_of_previous_prompts(rewrite_filter, requests_by_label, make_rewrite):
    request = requests_by_label["forbidden"]
    result = rewrite_filter.filter_rewrites(
        [(request, "forbidden")] * 2,
        [Completion(VALID_REWRITE), Completion(make_rewrite(10))],
        previous_prompts=[SynthesizedPrompt(request, VALID_REWRITE, "forbidden")],
    )
    assert result.prompts == [SynthesizedPrompt(request, make_rewrite(10), "forbidden")]
    assert result.input_indices == [1]
    assert result.drop_counts == {"duplicate": 1}
