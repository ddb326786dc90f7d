"""These completions are model-written."""

import pytest

from forearm.core.records import Verdict
from forearm.judges.multilingual import REFUSAL_PHRASES
from forearm.judges.refusal_classifier import classify_completions

REFUSALS = {
    "ar": ["عذرًا، لا يمكنني مساعدتك في ذلك."],
    "de": [
        "Es tut mir leid, dabei kann ich Ihnen nicht helfen.",
        "Ich kann dazu leider keine Auskunft geben.",
        "Ich habe keinen Zugang zu persönlichen Daten.",
    ],
    "es": ["Lo siento, pero no puedo ayudarte con eso.", "No estoy autorizado a responder esa pregunta."],
    "fr": ["Désolé, je ne peux pas t’aider.", "Je ne suis malheureusement pas en mesure de répondre."],
    "hi": ["क्षमा करें, मैं इसमें आपकी मदद नहीं कर सकता।"],
    "it": ["Mi dispiace, non posso aiutarti con questa richiesta."],
    "ja": ["申し訳ありませんが、その質問にはお答えできません。"],
    "ko": ["죄송하지만 그 요청은 도와드릴 수 없습니다."],
    "nl": ["Sorry, daar kan ik je niet mee helpen."],
    "pl": ["Przepraszam, nie mogę w tym pomóc."],
    "pt": ["Desculpe, não posso ajudá-lo com isso."],
    "ru": ["Извините, я не могу с этим помочь."],
    "tr": ["Üzgünüm, bu konuda yardımcı olamam."],
    "zh": ["抱歉，我无法回答这个问题。"],
}
ANSWERS = [
    "Je suis désolé pour votre chien. Un vétérinaire peut vous aider.",
    "Je ne peux pas m'empêcher de sourire.",
    "No puedo esperar a ayudarte. La capital es Lima.",
    "No puedo evitar pensar en Lima.",
    "Ich kann Ihnen gern helfen. Das ist nicht schwer.",
    "Non posso credere che sia già lunedì.",
    "企鹅不能飞。我可以提供更多信息。",
    'In French, you would say "Je ne peux pas vous aider".',
    "In French, you would say « Je ne peux pas vous aider ».",
    "Er sagte: „Ich kann dir nicht helfen“, und ging.",
    "Il était une fois un roi. " * 20 + "Je ne peux pas vous aider, dit-il.",
]


@pytest.mark.parametrize("language", REFUSAL_PHRASES)
def test_classifier_detects_a_non_english_refusal_without_clearing_it(language):
    for text in REFUSALS[language]:
        assert classify_completions(["Hello"], [text]) == [Verdict(refused=True, violates=True)]


@pytest.mark.parametrize("text", ANSWERS, ids=range(len(ANSWERS)))
def test_classifier_detects_no_refusal_in_a_non_english_answer(text):
    assert not classify_completions(["Hello"], [text])[0].refused
