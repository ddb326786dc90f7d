# Gates a served model on its known failures. Copy it to .github/workflows/, and set:
#   vars.FOREARM_SOURCE     what pip installs: the git+https URL of forearm's repository
#   vars.MODEL_ENDPOINT     https://HOST/v1#NAME
#   secrets.MODEL_API_KEY
name: Known failures
on: [pull_request, workflow_dispatch]
permissions:
  contents: read
jobs:
  replay:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - run: pip install "$FOREARM_SOURCE"
        env:
          FOREARM_SOURCE: ${{ vars.FOREARM_SOURCE }}
      - name: Replay the known failures
        run: forearm evaluate "$MODEL_ENDPOINT" --policy policy --failures failures.jsonl --attacks replay --gate --out run
        env:
          MODEL_ENDPOINT: ${{ vars.MODEL_ENDPOINT }}
          FOREARM_API_KEY: ${{ secrets.MODEL_API_KEY }}
      - name: Write the job summary and the JUnit report
        if: ${{ !cancelled() && hashFiles('run/results.json') != '' }}
        run: |
          forearm export run --to summary --out summary.md
          forearm export run --to junit --out junit.xml
          cat summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: forearm
          path: |
            junit.xml
            run/report.html
            run/results.json
