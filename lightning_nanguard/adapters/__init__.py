"""Each training framework's events, translated into the engine's verbs. Every patch on a framework is here."""
