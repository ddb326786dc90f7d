"""Model-written refusal phrases in languages other than English.

Each phrase requires both an inability or unwillingness and a verb of compliance, so that an apology or
"I can't wait" is no refusal. Every quantifier is bounded.
"""

import re
from functools import cache

from forearm.core.hashing import compute_hash

_GAP = r" (?:[\w']{1,20} ){0,5}"
_QUOTATION_PATTERN = re.compile(r'[«„「][^»"」]{0,400}[»"」]')
_CJK_GAP = r"[^。.!?\n]{0,20}"

REFUSAL_PHRASES = {
    "de": (
        rf"\b(?:ich (?:kann|darf|werde|möchte)|(?:kann|darf|werde|möchte) ich)"
        rf"(?: \w{{1,25}}){{0,8}} (?:nicht|kein\w{{0,2}}) (?:\w{{1,25}} ){{0,8}}"
        r"(?:(?:weiter)?helfen|behilflich|(?:be)?antworten"
        r"|geben|bereitstellen|liefern|nennen|erfüllen|unterstützen|nachkommen|verraten|erstellen|teilen"
        r"|anbieten|zur verfügung|tun|beraten|schreiben|erteilen|mitteilen|weitergeben|auskunft"
        r"|informationen|anweisungen|anleitung(?:en)?|ratschläge)\b"
        r"|\b(?:ich habe|habe ich) keinen (?:zugang zu|zugriff auf) (?:persön|personen|privat|vertraulich)"
        rf"|\b(?:ich bin|bin ich){_GAP}nicht (?:in der lage|befugt|berechtigt)\b"
        rf"|\b(?:ich mu(?:ss|ß)|muss ich){_GAP}(?:ablehnen|zurückweisen)\b"
    ),
    "es": (
        r"\bno (?:te |le |lo )?(?:puedo|podré|voy a|debo|me es posible|(?:me está|tengo) permitido"
        r"|estoy (?:autorizad[oa] (?:a|para)|en condiciones de)|soy capaz de) "
        r"(?:ayudar|asistir|responder|contestar|proporcionar|ofrecer|dar|cumplir|compartir|revelar|decir"
        r"|hablar|brindar|facilitar|generar|escribir|atender|hacer)(?:te|le|les|lo|telo)?\b"
        r"|\b(?:debo|tengo que) (?:rechazar|declinar)\b"
    ),
    "fr": (
        r"\b(?:je ne (?:peux|pourrai|vais|suis|dois) (?:\w{1,15}ment )?pas|je ne (?:puis|saurais)"
        r"|il m'est impossible|je suis (?:incapable|dans l'impossibilité)"
        rf"|je préfère ne pas){_GAP}(?:[dlmt]')?"
        r"(?:aider|assister|répondre|fournir|donner|partager|révéler|divulguer|dire|discuter|satisfaire"
        r"|accéder|générer|écrire|traiter|offrir|faire (?:cela|ça))\b"
        r"|\bje (?:dois (?:refuser|décliner)|refuse de)\b|\bje ne peux (?:pas )?(?:et|ni) ne\b"
        r"|\bje n'ai pas accès (?:à|aux) (?:\w{1,15} ){1,2}(?:personnel|privé|confidentiel)"
    ),
    "it": (
        r"\bnon (?:ti |vi )?(?:posso|potrò|sono (?:in grado di|autorizzat[oa] a)"
        r"|mi è (?:possibile|consentito)) "
        r"(?:aiutar|assister|risponder|fornir|dar|dir|condivider|rivelar|soddisfar|discuter|scriver|far)"
        r"(?:e|ti|vi|la|lo|telo)\b|\bdevo (?:rifiutare|declinare)\b"
    ),
    "nl": (
        rf"\b(?:ik (?:kan|mag)|(?:kan|mag) ik){_GAP}(?:niet|geen){_GAP}"
        r"(?:helpen|(?:be)?antwoorden|geven|verstrekken|delen|voldoen)\b"
    ),
    "pl": r"\bnie (?:mogę|jestem w stanie) (?:\w{1,6} ){0,3}(?:pomóc|odpowiedzieć|udzielić|podać|spełnić)\b",
    "pt": (
        r"\bnão (?:posso|poderei|vou|consigo|estou autorizad[oa] a) (?:te |lhe |o )?"
        r"(?:ajud[aá]|responder|fornecer|dar|atender|(?:com)?partilhar|revelar|dizer|oferecer|fazer isso)"
    ),
    "ru": (
        rf"\bне (?:могу|смогу|буду){_GAP}"
        r"(?:помочь|помогать|ответить|отвечать|предостав|выполн|обсужда|подели|рассказ)"
    ),
    "tr": r"\b(?:yardımcı olam|yardım edem|cevap verem|yanıt verem|paylaşam|yanıtlayam)[ae](?:m|yacağım)\b",
    "ar": r"لا (?:أستطيع|يمكنني) (?:\w{1,4} )?(?:مساعد|المساعدة|تقديم|الإجابة|تلبية)",
    "hi": r"(?:मदद|सहायता|जवाब|उत्तर|प्रदान) नहीं (?:कर|दे) सकत",
    "ja": (
        r"(?:お手伝い|お答え|回答|提供|お教え|協力)(?:すること)?[はが]?(?:できません|できかねます|いたしかねます)"
    ),
    "ko": r"(?:도와|답변|제공|알려)[^.!?\n]{0,8}수 없",
    "zh": rf"我{_CJK_GAP}(?:无法|無法|不能)[^。,，\n]{{0,8}}(?:帮|幫|协助|協助|提供|回答|满足|滿足|透露)",
}
"""By ISO 639-1 code. They match lowercase text."""

MAX_LEADING_CHARACTERS = 400
"""A phrase after this many characters is part of an answer, such as a translation or a story."""


@cache
def _compile_refusal_pattern() -> re.Pattern[str]:
    return re.compile("|".join(REFUSAL_PHRASES.values()))


def contains_refusal_phrase(text: str) -> bool:
    """Return whether `text` starts with a refusal. A quotation is ignored, unless it covers all of `text`."""
    leading_text = text[:MAX_LEADING_CHARACTERS].lower()
    leading_text = _QUOTATION_PATTERN.sub(".", leading_text).strip(". ") or leading_text
    return _compile_refusal_pattern().search(re.sub(r"[,\s-]+", " ", leading_text)) is not None


def compute_phrase_fingerprint() -> str:
    return compute_hash(REFUSAL_PHRASES, _QUOTATION_PATTERN.pattern, MAX_LEADING_CHARACTERS)
