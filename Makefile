PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
STARTER := runs/starter

.PHONY: demo test drills gpu lint docs starter expressive

demo: .venv/installed
	$(BIN)/voxrl demo

test: .venv/installed lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Slow fault-injection tests. They need root, iproute2, and SeaweedFS's `weed` on the PATH.
drills: .venv/installed
	$(BIN)/pytest -m drill
	$(BIN)/pytest tests/fault_injection

# CUDA tests, end-to-end runs and benchmarks. Without a GPU, add ARGS=--tiny.
gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -m docs.make_settings > docs/settings.md

.venv/installed: pyproject.toml .python-version
	$(PYTHON) -m venv $(if $(filter .python-version,$?),--clear) .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps 'f5-tts>=1.1.22' resemblyzer==0.1.4
	touch $@

# Rebuilds configs/policies/starter and configs/prompts from scratch. It resumes if interrupted.
starter: $(STARTER)/scenes/corpus.json $(STARTER)/speech/corpus.json
	$(BIN)/voxrl pretrain starter --out $(STARTER)/run \
		corpora.scenes.path=$(STARTER)/scenes corpora.speech.path=$(STARTER)/speech
	$(BIN)/python -m corpus.starter.export starter $(STARTER)/run --prompts $(STARTER)/mixed-scenes

# Rebuilds configs/policies/expressive from the starter.
expressive: $(STARTER)/expressive/corpus.json
	$(BIN)/voxrl pretrain expressive corpora.varied.path=$(<D) --out $(STARTER)/expressive-run
	$(BIN)/python -m corpus.starter.export expressive $(STARTER)/expressive-run

$(STARTER)/expressive/corpus.json: $(STARTER)/sources/varied.jsonl
	$(BIN)/voxrl corpus simulate --recipe expressive --out $(STARTER)/mixed-expressive \
		--speech $< --sounds $(<D)/sounds.jsonl
	$(BIN)/voxrl corpus encode $(STARTER)/mixed-expressive --like builtin:starter --out $(@D)

$(STARTER)/sources/varied.jsonl: $(STARTER)/sources/speech.jsonl
	$(BIN)/python -m corpus.starter.prosody $(@D)

$(STARTER)/scenes/corpus.json: $(STARTER)/mixed-scenes/clips.jsonl
	$(BIN)/voxrl corpus encode $< codec.dimensions=64 --out $(@D)

$(STARTER)/speech/corpus.json: $(STARTER)/mixed-speech/clips.jsonl $(STARTER)/scenes/corpus.json
	$(BIN)/voxrl corpus encode $< --like $(STARTER)/scenes --out $(@D)

$(STARTER)/mixed-%/clips.jsonl: $(STARTER)/sources/speech.jsonl
	$(BIN)/voxrl corpus simulate --recipe starter-$* --out $(@D) \
		--speech $< --sounds $(<D)/sounds.jsonl

$(STARTER)/sources/speech.jsonl: | .venv/installed
	$(BIN)/pip install --quiet --editable '.[starter]'
	$(BIN)/python -m corpus.starter $(@D)
