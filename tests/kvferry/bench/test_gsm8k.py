import json

import pyarrow
import pytest
from pyarrow import parquet

from kvferry.eval.gsm8k import final_number, load_problems
from tests.kvferry.bench.scripted import answer
from tests.support.serving import ROOT, environment, kvferry, serve, the_one_error

DATA = ROOT.parent / "shared/data/gsm8k"
SUMS = [{"question": f"What is {n} + {n}?", "answer": f"Add.\n#### {2 * n}"} for n in range(7)]


@pytest.fixture
def gsm8k():
    if not DATA.is_dir():
        pytest.skip(f"needs GSM8K's test.jsonl and shots.jsonl in {DATA}")
    return "--dataset-path", DATA / "test.jsonl", "--shots-path", DATA / "shots.jsonl"


def evaluate(url, saved, *flags, **options):
    result = kvferry("eval", "gsm8k", "--url", url, "--result-filename", saved, *flags, **options)
    return json.loads(saved.read_text()), result


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7\n#### 1,200 eggs, not 5", "1200"),
        ("She earns $18.00.", "18"),
        ("It is 5-3", "3"),
        ("It falls to -$2.50", "-2.5"),
        ("Either 1,2", "2"),
        ("So 100\n####", "100"),
        ("I do not know.", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


@pytest.mark.slow  # the data is not in the repository
def test_every_answer_of_the_real_test_set_is_read(gsm8k):
    shots, questions = load_problems(gsm8k[1], gsm8k[3], 5)
    assert (len(shots), len(questions)) == (5, 1319)
    for problem in questions:
        expected = problem.answer.rpartition("#### ")[2].replace(",", "")
        assert final_number(problem.answer) == expected


def test_right_wrong_invalid_and_failed_answers_are_told_apart(scripted, tmp_path):
    (tmp_path / "sums").write_text("\n".join(map(json.dumps, SUMS)))
    texts = {2: "#### 4", 3: "It is 6.\n\nQuestion: 99", 4: "#### 9", 5: "No idea."}

    def script(_, body):
        n = int(body["prompt"].split()[-4])
        return answer(body, [texts[n]]) if n in texts else 503

    scripted.script = script
    flags = ("--dataset-path", tmp_path / "sums", "--num-shots", 2)
    score, result = evaluate(scripted.url, tmp_path / "score", *flags)
    assert (score["accuracy"], score["invalid"], score["run"]["failed"]) == (0.4, 1, 1)
    assert [entry["given"] for entry in score["answers"]] == ["4", "6", "9", None, None]
    assert "0.400 (2 of 5)" in result.stdout and "failed" in the_one_error(result)
    assert scripted.requests[0]["prompt"] == (
        "Question: What is 0 + 0?\nAnswer: Add.\n#### 0\n\n"
        "Question: What is 1 + 1?\nAnswer: Add.\n#### 2\n\n"
        "Question: What is 2 + 2?\nAnswer:"
    )


def test_the_hubs_files_are_read_and_a_low_accuracy_fails(scripted, tmp_path):
    repository = tmp_path / "datasets--openai--gsm8k"
    folder = repository / "snapshots" / ("0" * 40) / "main"
    folder.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    for split, rows in (("train", SUMS[:5]), ("test", SUMS[5:])):
        table = pyarrow.Table.from_pylist(rows)
        parquet.write_table(table, folder / f"{split}-00000-of-00001.parquet")
    scripted.script = lambda _, body: answer(body, ["10"])
    env = environment(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    score, result = evaluate(scripted.url, tmp_path / "score", "--min-accuracy", 0.6, env=env)
    assert [entry["expected"] for entry in score["answers"]] == ["10", "12"]
    assert the_one_error(result) == "accuracy 0.500 is below 0.6"


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_split_and_unified_give_the_same_answers(gsm8k, smollm2, tmp_path):
    answers = []
    for prefill in (1, 0):
        with serve(smollm2, "--dtype", "float32", "--prefill", prefill) as server:
            flags = (*gsm8k, "--num-questions", 100, "--max-concurrency", 25)
            score, result = evaluate(server.url, tmp_path / "score", *flags, timeout=3600)
            print(result.stdout)
            assert result.returncode == 0, result.stderr
            assert bool(server.total("kv_bytes_received")) == bool(prefill)
        answers.append(score["answers"])
    assert answers[0] == answers[1]
