"""All that is known of run folders of earlier versions."""
